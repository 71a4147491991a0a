"""Episodes go on independently of each other."""

import asyncio
import threading

from sapwood.models.paged import PagedModel
from tests.support.trainer import record_updates, train

QUESTION = {"data.train": [{"prompt": [{"role": "user", "content": "go"}]}], "steps": 1, "sampling.prompts": 1}


def racing(slow):
    """In each batch, the episode numbered `slow` waits in its first turn until another has ended."""
    made, ended = [], threading.Event()

    class Race:
        def __init__(self):
            self.is_slow = len(made) == slow
            made.append(self)

        async def __call__(self, messages):
            assert not self.is_slow or await asyncio.to_thread(ended.wait, 20)
            return "again"

        def close(self):
            ended.set()
            if self.is_slow:
                made.clear()
                ended.clear()

    return Race


def test_a_slow_episode_holds_up_no_other_and_changes_no_result(tmp_path, monkeypatch):
    seen = record_updates(monkeypatch)
    for slow in (0, 1):
        train(tmp_path / str(slow), environment=racing(slow), **QUESTION, **{"sampling.n": 2})
    (first, _), (second, _) = seen
    assert first["response"] == second["response"] and first["response"][0] != first["response"][1]


def test_twelve_turns_sample_little_more_than_their_tokens(tmp_path, monkeypatch):
    computed, logits = [], PagedModel.logits

    def counting(self, runner, inputs, spans):
        computed.append(len(spans.places))
        return logits(self, runner, inputs, spans)

    def reward(completions):
        batches.append(sum(computed))
        computed.clear()
        return [0] * len(completions)

    seen, batches = record_updates(monkeypatch), []
    monkeypatch.setattr(PagedModel, "logits", counting)
    environment = {"function": lambda messages: "and once again", "max_turns": 12}
    run = train(tmp_path, environment=environment, **QUESTION, **{"reward.functions": reward})
    rows = seen[0][0]
    tokens = sum(len(row["prompt"] + row["response"]) for row in rows)
    assert run.metrics[0]["sample/turns"] == 12 and 0.8 * tokens < batches[1] <= 1.5 * tokens

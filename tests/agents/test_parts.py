"""The scorer, the environment and the collector, with no trainer and no model."""

import pytest
import torch.distributed as dist

from sapwood.agents.collecting import EpisodeCollector, SamplingRequest
from sapwood.agents.environments import Environment, Session
from sapwood.agents.episodes import Episode
from sapwood.agents.requests import BatchedRequests
from sapwood.agents.scoring import Scorer, load_rewards
from sapwood.chat.encoding import Encoder
from sapwood.config.schema import Reward, Sampling
from sapwood.data.examples import Example
from tests.support.trainer import Scripted, tiny_tokenizer


def finished(job):
    try:
        while True:
            next(job)
    except StopIteration as end:
        return end.value


def test_a_scorer_weighs_its_functions():
    def length(completions, hint):
        assert hint == [None, None]
        return [len(completion) for completion in completions]

    scorer = Scorer(load_rewards(Reward(functions=["exact", length], weights=[10, 0.5])), columns=["hint"])
    scores = scorer.score([Example({"prompt": "2+2=", "answer": "4"})] * 2, ["4", "five"], [[1], [2]])
    assert [(score["reward/exact"], score["reward"]) for score in scores] == [(1, 10.5), (0, 2)]
    with pytest.raises(ValueError, match="asks for the column `answer`"):
        scorer.check([Example({"prompt": "2+2="})])


def test_an_environment_answers_with_its_function_or_its_tools():
    def double(x: int) -> int:
        """Doubles.

        Args:
            x: A number.
        """
        return 2 * x

    environment = Environment(lambda messages, secret: None if messages[-1]["content"] == secret else "no", [double])
    session = Session(environment, Episode(Example({"secret": "42"})))
    turns = ["41", "42", '<tool_call>{"name": "double", "arguments": {"x": 21}}</tool_call>']
    encoder = Encoder(tiny_tokenizer(), tools=[double])
    replies = [encoder.read([1], encoder.tokens(turn)) for turn in turns]
    answers = [finished(session.answer([reply.message], reply)) for reply in replies]
    assert answers == [[{"role": "user", "content": "no"}], [], [{"role": "tool", "name": "double", "content": "42"}]]


def test_collecting_makes_no_collective_call(monkeypatch):
    def messages_seen(completions):
        return [len(messages) for messages in completions]

    environment = Environment(lambda messages: "again" if messages[-1]["content"] == "no" else None, max_turns=3)
    scorer = Scorer(load_rewards(Reward(functions=messages_seen)))
    collector = EpisodeCollector(Encoder(tiny_tokenizer()), environment, scorer, Sampling(max_new_tokens=4), 100)
    examples = [Example({"prompt": [{"role": "user", "content": text}]}) for text in ("long" * 50, "go")]
    sampler = Scripted(lambda text, number: "yes</s>" if number else "no</s>")
    # As on the first of two ranks, but with no process group: any collective call would raise.
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda *group: 2)
    monkeypatch.setattr(dist, "get_rank", lambda *group: 0)
    episodes = collector.sample(
        examples, BatchedRequests(sampler.sample), SamplingRequest(2, 1.0, seed=lambda *keys: 0)
    )
    too_long, rows = collector.score(episodes, temperature=1.0)
    assert too_long == []
    assert [(row["sample/turns"], row["reward"]) for row in rows] == [(3, 5), (1, 1)]

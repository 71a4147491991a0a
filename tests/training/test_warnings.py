import math

import pytest
import torch

import sapwood as sw
from tests.support.trainer import Scripted, chat_model, letters, train


class Stale(Scripted):
    def sample(self, prompts, **settings):
        batch = super().sample(prompts, **settings)
        return batch.with_columns(rollout_log_probs=[[-1.0] * length for length in batch.lengths])


class Broken(sw.losses.Term):
    def per_token(self, tokens):
        return tokens.log_probs * math.inf


def certain_model():
    model = chat_model()
    with torch.no_grad():
        model.lm_head.weight *= 1000
    return model


CASES = {
    "equal-rewards": lambda: {"reward.functions": lambda prompts: [0.5] * len(prompts)},
    "not-finite": lambda: {
        "reward.functions": lambda completion_ids: [math.nan, math.inf, *letters(completion_ids)[2:]]
    },
    "cut-off": lambda: {"log.ignore": []},
    "entropy": lambda: {"model": certain_model(), "reward.functions": lambda prompts: list(range(len(prompts)))},
    "clipped": lambda: {"update.epochs": 6, "loss.clip_low": 1e-4, "loss.clip_high": 1e-4},
    "sampler": lambda: {"sampler": Stale(lambda text, number: "z" * (number + 1))},
    "skipped": lambda: {"loss": Broken()},
}


@pytest.mark.parametrize("key", CASES)
def test_it_says_once_why_a_run_does_not_learn(key, tmp_path, capsys):
    run = train(tmp_path, steps=5, **{"log.ignore": ["cut-off"], "optim.lr": 1e-3} | CASES[key]())
    assert [line["key"] for line in run.log("warnings")] == [key]
    assert capsys.readouterr().out.count(run.summary["warnings"][0]) == 1
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_a_run_that_has_learned_its_task_gets_no_warning(tmp_path):
    def first_is_a_letter(completion_ids):
        return [float(13 <= ids[0] < 39) for ids in completion_ids]

    settings = {"reward.functions": first_is_a_letter, "sampling.max_new_tokens": 1, "sampling.n": 16}
    run = train(tmp_path, steps=20, **settings, **{"log.ignore": ["cut-off"], "optim.lr": 0.05})
    worst = [line["rewards/min"] for line in run.metrics]
    assert any(worst[first : first + 3] == [1, 1, 1] for first in range(20))
    assert run.summary["warnings"] == []

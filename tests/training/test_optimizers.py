"""The choice of optimiser."""

import pytest
import torch

import sapwood as sw
from sapwood.config import load_config
from sapwood.training.optimizers import build_optimizer
from tests.support.ranks import on_ranks
from tests.support.trainer import train


def optimizer(**settings):
    config = load_config(None, {"optim": settings})
    return build_optimizer(config.optim, config.project)([("weight", torch.nn.Parameter(torch.ones(2, 2)))], 0.5)


@pytest.mark.parametrize(
    ("settings", "kind", "options"),
    [
        ({}, "AdamW", {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "fused": True}),
        ({"name": "Adam", "betas": [0.5, 0.6]}, "Adam", {"betas": (0.5, 0.6)}),
        (
            {"name": "sgd", "options": {"momentum": 0.9}, "weight_decay": 0.1},
            "SGD",
            {"momentum": 0.9, "weight_decay": 0.1},
        ),
        ({"name": "adafactor"}, "Adafactor", {"eps": (None, 1e-3)}),
        ({"name": "torch.optim:RMSprop", "eps": 0.1}, "RMSprop", {"eps": 0.1}),
        ({"name": lambda parameters, lr: torch.optim.Muon(parameters, lr=lr)}, "Muon", {}),
        ({"quantize": "8bit"}, "AdamW8bit", {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}),
        ({"name": "adam", "quantize": "8bit"}, "Adam8bit", {}),
    ],
)
def test_the_named_optimiser_gets_the_settings(settings, kind, options):
    made = optimizer(**settings)
    assert type(made).__name__ == kind
    assert made.defaults.items() >= (options | {"lr": 0.5}).items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "adamww"}, "Did you mean `adamw`"),
        ({"name": "sgd", "betas": [0.9, 0.999]}, "takes no `betas`"),
        ({"name": "sgd", "options": {"momentun": 1}}, "Did you mean `optim.options.momentum`"),
        ({"name": "sgd", "options": {"momentum": -1}}, "momentum"),
        ({"name": "sgd", "quantize": "8bit"}, "`optim.quantize` works with"),
        ({"options": {"lr": 1}}, "a key of its own"),
        ({"name": lambda parameters, lr: None}, "must give a `torch.optim.Optimizer`"),
    ],
)
def test_what_it_cannot_follow_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        optimizer(**settings)


def gradient_norms(folder, parts, **optim):
    rows = [{"prompt": [3], "response": [5 + n, 6], "group": n // 2, "reward": n % 2} for n in range(4)]
    settings = {"data.rollouts": sw.Rollouts.from_rows(rows), "optim": optim, "checkpoint.every": 9}
    runs = [train(folder, steps=steps, resume=True, **settings) for steps in parts]
    return [line["grad_norm"] for line in runs[-1].metrics]


def test_adafactor_resumes_with_its_statistics(tmp_path):
    whole = gradient_norms(tmp_path / "whole", [3], name="adafactor")
    assert whole[2] != pytest.approx(whole[0], rel=1e-3)
    assert gradient_norms(tmp_path / "parts", [1, 3], name="adafactor") == whole


def sharded(folder):
    with pytest.raises(ValueError, match="Adafactor cannot step sharded"):
        gradient_norms(folder, [1], name="adafactor")
    return gradient_norms(folder, [1, 3], name="sgd", options={"momentum": 0.9})


def test_on_two_ranks_momentum_resumes_and_adafactor_is_refused(tmp_path):
    whole = gradient_norms(tmp_path / "one", [3], name="sgd", options={"momentum": 0.9})
    assert on_ranks(2, sharded, tmp_path / "two")[0] == pytest.approx(whole, rel=1e-5)

"""One program, run in this process on all rows and on several ranks with a share each."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
import torch

import sapwood as sw
from sapwood.distributed import rank, world_size
from sapwood.distributed.access import whole
from tests.support.models import relative_error, tiny_model
from tests.support.ranks import on_ranks


def adamw(parameters):
    # With the usual epsilon, Adam turns rounding in a gradient that should be 0 into a whole step.
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, weight_decay=0.1)


def weights(learner):
    return {name: whole(p).clone() for name, p in learner.policy.trainable()}


def own(rows, owners=None):
    """This rank's rows. By default ranks have uneven shares, and of three or more the first has none."""
    return sw.Rollouts.from_rows(
        row for row, owner in zip(rows, owners_of(rows, owners), strict=True) if owner == rank()
    )


def owners_of(rows, owners=None, size=None):
    size = size or world_size()
    if owners is None:
        owners = np.random.default_rng(len(rows)).integers(size > 2, size, len(rows))
    return [min(owner, size - 1) for owner in owners]


@dataclass
class Program:
    rows: list
    loss: Any
    owners: list | None = None
    model: Any = tiny_model  # a function
    policy: dict = field(default_factory=dict)
    learner: dict = field(default_factory=dict)
    parallel: dict = field(default_factory=dict)  # the learner's settings on several ranks
    updates: int = 0

    def make(self, **settings):
        model = self.model()
        torch.manual_seed(rank())  # adapters then start differently on each rank
        policy = sw.load_policy(model, **{"precision": "fp32", "device": "cpu"} | self.policy)
        settings = {"optimizer": adamw} | self.learner | (self.parallel if world_size() > 1 else {}) | settings
        return sw.Learner(policy, **settings)

    def __call__(self):
        learner, batch = self.make(), own(self.rows, self.owners)
        result = {"scores": vars(learner.score(batch, entropy=True))}
        result["metrics"] = learner.forward_backward(batch, self.loss)
        result["gradients"] = learner.gradients()
        result["steps"] = [learner.optim_step()]
        result["steps"] += [learner.update(batch, self.loss, minibatches=2) for _ in range(self.updates)]
        return result | {"weights": weights(learner)}


def assert_same_metrics(got, want, tolerance=1e-4):
    # Ranks may compute a shared prefix once each.
    got, want = ({name: x for name, x in side.items() if name != "tokens/computed"} for side in (got, want))
    assert got == pytest.approx(want, rel=tolerance, abs=tolerance / 10)


def assert_as_one_process(size, program):
    """Scores, metrics, gradients and weights, on every rank. Returns the ranks' results."""
    want, results = program(), on_ranks(size, program)
    owners = owners_of(program.rows, program.owners, size)
    for number, got in enumerate(results):
        for name, scores in want["scores"].items():
            expected = scores and [row for row, owner in zip(scores, owners, strict=True) if owner == number]
            torch.testing.assert_close(got["scores"][name], expected, rtol=1e-4, atol=1e-4)
        for ours, theirs in zip([got["metrics"], *got["steps"]], [want["metrics"], *want["steps"]], strict=True):
            assert_same_metrics(ours, theirs)
        assert relative_error(got["gradients"], want["gradients"]) <= 1e-4
        torch.testing.assert_close(got["weights"], want["weights"], rtol=1e-4, atol=1e-5)
        assert (got["metrics"], got["steps"]) == (results[0]["metrics"], results[0]["steps"])
    return results

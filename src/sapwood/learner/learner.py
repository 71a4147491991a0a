"""Turning scored rollouts into a weight update."""

import math
from collections.abc import Callable, Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sapwood.correction import diagnostics
from sapwood.learner.minibatches import split_rows
from sapwood.learner.passes import run_passes
from sapwood.learner.scores import PerToken, Scores
from sapwood.learner.stepping import LossScale, clipped_step, whole_gradients
from sapwood.losses import Loss
from sapwood.losses.objective import Objective
from sapwood.metrics import merge_steps
from sapwood.policies import Policy, Request
from sapwood.policies.memory import default_max_tokens
from sapwood.rollouts import Rollouts


class Learner:
    """Scores batches, accumulates exact gradients and steps.

    `optimizer` maps the trainable (name, parameter) pairs to an optimiser, and `scheduler` maps that to a
    scheduler. `max_tokens` is the one memory knob: the tokens that one rank computes in one pass.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        optimizer: Callable[[list[tuple[str, nn.Parameter]]], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        max_grad_norm: float | None = 1.0,
        max_tokens: int | None = None,
        sequence_parallel: int = 1,
        mesh: Any = None,
        skip_zero_advantage: bool = True,
        seed: int = 0,
    ) -> None:
        if not isinstance(policy, Policy):
            raise ValueError(f"Learner takes a policy, not a {type(policy).__name__}. Make one with `load_policy`.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"`max_grad_norm` must be positive, or None for no clipping, not {max_grad_norm}.")
        if optimizer is not None and not (callable(optimizer) and policy.trainable()):
            raise ValueError(
                "`optimizer` needs a policy with trainable weights, and must be a function such as "
                "`lambda params: torch.optim.AdamW(params, lr=1e-6)`."
            )
        if scheduler is not None and optimizer is None:
            raise ValueError("A `scheduler` needs an `optimizer`.")
        self.policy = policy
        self.max_grad_norm = max_grad_norm
        self.max_tokens = default_max_tokens(policy) if max_tokens is None else _positive("max_tokens", max_tokens)
        self.skip_zero_advantage = skip_zero_advantage
        self.seed = seed
        self.optimizer = None if optimizer is None else optimizer(policy.trainable())
        self.scheduler = None if scheduler is None or self.optimizer is None else scheduler(self.optimizer)
        self._loss_scale = LossScale(policy.precision == "fp16")
        self._updates = 0

    def score(self, batch: Rollouts, entropy: bool = False, *, sum_pi_squared: bool = False) -> Scores:
        """The current log-probs of the responses, and the values if there is a value head. No gradient."""
        self._check(batch)
        wanted = {"log_probs": True, "entropy": entropy, "sum_pi_squared": sum_pi_squared}
        wanted["new_values"] = self.policy.value_head is not None
        outputs = self._score(batch, [name for name in wanted if wanted[name]])
        return Scores(
            **{
                name.removeprefix("new_"): PerToken(torch.tensor(row) for row in batch.spread(x.float().numpy()))
                for name, x in outputs.items()
            }
        )

    def forward_backward(
        self, batch: Rollouts, loss: Loss, *, statistics: dict[str, PerToken] | None = None
    ) -> dict[str, float]:
        """Adds the gradient of `loss` over the whole batch, and returns the metrics.

        A dict passed as `statistics` receives the per-token values behind them.
        """
        self._check(batch)
        return self._forward_backward(batch, loss, on_policy=False, statistics=statistics)

    def optim_step(self) -> dict[str, float]:
        """Clips, steps and zeroes the gradients. If they are not finite, nothing else changes."""
        optimizer = self._optimizer()
        rate = float(optimizer.param_groups[0]["lr"])
        parameters = [parameter for _, parameter in self.policy.trainable()]
        norm = clipped_step(optimizer, whole_gradients(parameters), self._loss_scale.value, self.max_grad_norm)
        finite = math.isfinite(norm)
        if finite and self.scheduler is not None:
            self.scheduler.step()
        self._loss_scale.update(finite)
        self.policy.zero_grad()
        return {"grad_norm": norm, "lr": rate, "skipped": float(not finite)}

    def update(self, batch: Rollouts, loss: Loss, *, epochs: int = 1, minibatches: int = 1) -> dict[str, float]:
        """The PPO loop: one step for each mini-batch of each epoch. It supplies `old_log_probs` if they are missing."""
        self._optimizer()
        self._check(batch)
        parts = [
            rows
            for epoch in range(_positive("epochs", epochs))
            for rows in split_rows(batch, _positive("minibatches", minibatches), self.seed, self._updates, epoch)
        ]
        spent = 0
        if len(parts) > 1:
            batch, spent = self._ready_for_steps(batch, loss)
        steps = [self._forward_backward(batch[rows], loss, on_policy=True) | self.optim_step() for rows in parts]
        self._updates += 1
        metrics = merge_steps(steps)
        metrics["tokens/computed"] += spent
        return metrics

    def gradients(self) -> dict[str, Tensor]:
        """A copy of the accumulated gradients, unscaled, by the model's own parameter names."""
        scale = self._loss_scale.value
        return {name: torch.zeros_like(p) if p.grad is None else p.grad / scale for name, p in self.policy.trainable()}

    def export(self, folder: str | PathLike[str]) -> None:
        """Writes a folder, with the tokenizer, that plain transformers loads."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.policy.export(Path(folder), self.policy.state_dict())

    def _optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise ValueError("This learner cannot step. Pass `optimizer=lambda params: torch.optim.AdamW(params)`.")
        return self.optimizer

    def _check(self, batch: Rollouts) -> None:
        if not isinstance(batch, Rollouts):
            raise ValueError(f"Expected Rollouts, not a {type(batch).__name__}. Make them with `Rollouts.from_rows`.")
        if 0 in (temperatures := batch.column("temperature")):
            raise ValueError(
                f"Row {temperatures.index(0)}: `temperature` is 0. Greedy samples have no probabilities to score "
                "or train on; sample at a positive temperature."
            )
        self.policy.check(batch)

    def _score(self, batch: Rollouts, outputs: Collection[str]) -> dict[str, Tensor]:
        rows = np.flatnonzero(batch.scored_counts)
        return run_passes(self.policy, Request.over(batch, outputs), rows, self.max_tokens)[0]

    def _objective(
        self, batch: Rollouts, loss: Loss, score: Callable[[set[str]], Mapping[str, Tensor]], on_policy: bool
    ) -> Objective:
        if isinstance(loss, Loss) and self.policy.value_head is None:
            for _, term in loss.terms:
                if "new_values" in term.needs:
                    raise ValueError(f"{type(term).__name__} needs values. Load the policy with `value_head=True`.")
        return Objective(loss, batch, score=score, on_policy=on_policy, skip_zero_advantage=self.skip_zero_advantage)

    def _forward_backward(
        self, batch: Rollouts, loss: Loss, on_policy: bool, statistics: dict[str, PerToken] | None = None
    ) -> dict[str, float]:
        spent = []

        def run(request: Request, rows: np.ndarray) -> dict[str, Tensor]:
            outputs, tokens = run_passes(self.policy, request, np.flatnonzero(rows), self.max_tokens)
            spent.append(tokens)
            return outputs

        def scaled_loss(index: np.ndarray, outputs: Mapping[str, Tensor]) -> Tensor:
            return objective.value(index, outputs) * self._loss_scale.value

        objective = self._objective(
            batch, loss, lambda outputs: run(Request.over(batch, outputs), batch.scored_counts), on_policy
        )
        request = Request.over(batch, objective.outputs, loss=scaled_loss, whole_rows=objective.needs_whole_rows)
        outputs = run(request, objective.computed)
        metrics, per_token = objective.report(outputs)
        if "log_probs" in outputs and batch.has("rollout_log_probs").any():
            metrics |= diagnostics(batch, objective.computed, outputs["log_probs"])
        if statistics is not None:
            for name, values in per_token.items():
                statistics[name] = PerToken(torch.tensor(row).float() for row in batch.spread(values))
        return metrics | {"tokens/computed": float(sum(spent))}

    def _ready_for_steps(self, batch: Rollouts, loss: Loss) -> tuple[Rollouts, int]:
        """Before the first of several steps: meets any error in the whole batch, and fixes the old log-probs."""
        reads_all = []

        def pretend(outputs: set[str]) -> dict[str, Tensor]:
            reads_all.append(True)
            return {name: torch.zeros(len(batch.scored_rows)) for name in outputs}

        objective = self._objective(batch, loss, pretend, on_policy=True)
        lacking = ~batch.has("old_log_probs") & (batch.scored_counts > 0 if reads_all else objective.computed)
        if not (lacking.any() and any("old_log_probs" in term.needs for _, term in loss.terms)):
            return batch, 0
        request = Request.over(batch, ["log_probs"])
        outputs, spent = run_passes(self.policy, request, np.flatnonzero(lacking), self.max_tokens)
        old = zip(lacking, batch.spread(outputs["log_probs"].numpy()), batch.column("old_log_probs"), strict=True)
        return batch.with_columns(old_log_probs=[scored if lacks else given for lacks, scored, given in old]), spent


def _positive(name: str, value: int) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"`{name}` must be a whole number, 1 or more, not {value!r}.")
    return int(value)

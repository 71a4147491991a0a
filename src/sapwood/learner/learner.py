"""Turning scored rollouts into a weight update."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sapwood.checkpoint.folders import publish
from sapwood.correction import diagnostics
from sapwood.distributed.access import sharding_of, unsharded, whole
from sapwood.distributed.ranks import agree, all_gather, rank, together, world_size
from sapwood.distributed.union import Union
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

if TYPE_CHECKING:
    from sapwood.learner.saving import Parts


class Learner:
    """Scores batches, accumulates exact gradients and steps.

    `optimizer` maps the trainable (name, parameter) pairs to an optimiser, and `scheduler` maps that to a
    scheduler. `max_tokens` is the one memory knob: the tokens that one rank computes in one pass.

    On several ranks it shards the policy, and every rank must make the same calls, with rows of its own or none.
    `mesh` is "hybrid" (shards within a node, replicas across nodes), (replicas, shards) or a DeviceMesh.
    `sequence_parallel` ranks share each pass. `offload` keeps weights, gradients and optimiser state on the host.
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
        offload: bool = False,
        skip_zero_advantage: bool = True,
        seed: int = 0,
    ) -> None:
        with together():
            _check_settings(policy, optimizer, scheduler, max_grad_norm, max_tokens, sequence_parallel)
        agree(
            layout=policy.layout,
            precision=policy.precision,
            max_grad_norm=max_grad_norm,
            sequence_parallel=sequence_parallel,
            mesh=getattr(mesh, "shape", mesh),
            offload=offload,
            skip_zero_advantage=skip_zero_advantage,
        )
        self._spread = None
        if world_size() > 1 or mesh is not None or offload or sharding_of(policy):
            from sapwood.learner.spread import Spread  # FSDP2 takes a second to import

            self._spread = Spread(policy, mesh, offload, sequence_parallel)
        self.policy = policy
        self.max_grad_norm = max_grad_norm
        self.max_tokens = int(min(all_gather(default_max_tokens(policy) if max_tokens is None else max_tokens)))
        self.skip_zero_advantage = skip_zero_advantage
        self.seed = all_gather(seed)[0]
        self.optimizer = None if optimizer is None else optimizer(policy.trainable())
        self.scheduler = None if scheduler is None or self.optimizer is None else scheduler(self.optimizer)
        #: The tokens that each rank computed in the last `score`, `forward_backward` or `update`.
        self.tokens_by_rank = np.zeros(world_size())
        self._loss_scale = LossScale(policy.precision == "fp16")
        self._updates = 0
        self._torn = False  # whether the gradients hold part of a call that failed

    def score(self, batch: Rollouts, entropy: bool = False, *, sum_pi_squared: bool = False) -> Scores:
        """The current log-probs of the responses, and the values if there is a value head. No gradient."""
        wanted = {"log_probs": True, "entropy": entropy, "sum_pi_squared": sum_pi_squared}
        wanted["new_values"] = self.policy.value_head is not None
        with self._call(batch, call="score", **wanted) as union:
            request = Request.over(union.batch, [name for name in wanted if wanted[name]])
            outputs, _ = self._run(union, request, union.batch.scored_counts)
        return Scores(**{name.removeprefix("new_"): _own(union, x.numpy()) for name, x in outputs.items()})

    def forward_backward(
        self, batch: Rollouts, loss: Loss, *, statistics: dict[str, PerToken] | None = None
    ) -> dict[str, float]:
        """Adds the gradient of `loss` over the whole batch, and returns the metrics.

        A dict passed as `statistics` receives the per-token values behind them.
        """
        with self._call(batch, call="forward_backward", loss=_outline(loss)) as union:
            return self._forward_backward(union, union.batch, loss, on_policy=False, statistics=statistics)

    def optim_step(self) -> dict[str, float]:
        """Clips, steps and zeroes the gradients. If they are not finite, nothing else changes."""
        optimizer = self._optimizer()
        self._check_gradients()
        rate = float(optimizer.param_groups[0]["lr"])
        gradients = whole_gradients([parameter for _, parameter in self.policy.trainable()])
        over_shards = None if self._spread is None else self._spread.sharding.over_shards
        norm = clipped_step(optimizer, gradients, self._loss_scale.value, self.max_grad_norm, over_shards)
        finite = math.isfinite(norm)
        if finite and self.scheduler is not None:
            self.scheduler.step()
        self._loss_scale.update(finite)
        self.policy.zero_grad()
        return {"grad_norm": norm, "lr": rate, "skipped": float(not finite)}

    def update(self, batch: Rollouts, loss: Loss, *, epochs: int = 1, minibatches: int = 1) -> dict[str, float]:
        """The PPO loop: one step for each mini-batch of each epoch. It supplies `old_log_probs` if they are missing."""
        self._optimizer()
        with self._call(batch, call="update", loss=_outline(loss), epochs=epochs, minibatches=minibatches) as union:
            batch, spent = union.batch, 0
            parts = [
                rows
                for epoch in range(_positive("epochs", epochs))
                for rows in split_rows(batch, _positive("minibatches", minibatches), self.seed, self._updates, epoch)
            ]
            if len(parts) > 1:
                batch, spent = self._ready_for_steps(union, loss)
            steps = [self._forward_backward(union, batch[rows], loss, True) | self.optim_step() for rows in parts]
        self._updates += 1
        metrics = merge_steps(steps)
        metrics["tokens/computed"] += spent
        return metrics

    def gradients(self) -> dict[str, Tensor]:
        """A copy of the accumulated gradients, whole and unscaled, by the model's own parameter names."""
        self._check_gradients()
        scale = self._loss_scale.value
        return {
            name: torch.zeros(p.shape, dtype=p.dtype, device=p.device) if p.grad is None else whole(p.grad) / scale
            for name, p in self.policy.trainable()
        }

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by, to keep fp16 gradients from underflowing. It is 1 in other precisions."""
        return self._loss_scale.value

    def save(self, folder: str | PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Writes all that training needs to go on, and the JSON dict `extra`. It happens wholly or not at all."""
        self._check_gradients()
        counters = {"updates": self._updates, "loss_scale": asdict(self._loss_scale)}
        self._parts().save(_path(folder), counters, extra)

    def load(self, folder: str | PathLike[str]) -> dict[str, Any]:
        """Goes on from what `save` wrote, on any number of ranks, and returns its `extra`."""
        state = self._parts().load(_path(folder))
        self._updates, scale = state["counters"]["updates"], state["counters"]["loss_scale"]
        if scale["enabled"] == self._loss_scale.enabled:
            vars(self._loss_scale).update(scale)
        elif gradients := self._accumulated():
            torch._foreach_mul_(gradients, self._loss_scale.value / scale["value"])
        self._torn = False
        return state["extra"]

    def export(self, folder: str | PathLike[str], merge: bool = False) -> None:
        """Writes a folder, with the tokenizer, that plain transformers or peft loads, in place of an earlier export.

        With `merge`, an adapter is added into the weights.
        """
        policy = self.policy
        with unsharded(policy, host=True), together():
            if rank() == 0:
                publish(_path(folder), lambda staging: policy.export(staging, policy.state_dict(), merge=merge))

    def _parts(self) -> Parts:
        from sapwood.learner.saving import Parts  # torch's checkpointing takes a second to import

        return Parts(self.policy, self.optimizer, self.scheduler)

    def _optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise ValueError("This learner cannot step. Pass `optimizer=lambda params: torch.optim.AdamW(params)`.")
        return self.optimizer

    def _accumulated(self) -> list[Tensor]:
        return [p.grad for p in self.policy.parameters() if p.grad is not None]

    def _check_gradients(self) -> None:
        self._torn = self._torn and bool(self._accumulated())
        if self._torn:
            raise ValueError(
                "A call failed midway, and left part of its gradient among those of earlier calls. "
                "Call `learner.policy.zero_grad()`, and repeat them."
            )

    @contextmanager
    def _accumulating(self) -> Iterator[None]:
        """If the block fails, no step takes the part of a gradient that it leaves."""
        self._check_gradients()
        self._torn, is_first = True, not self._accumulated()
        try:
            yield
            self._torn = False
        finally:
            if self._torn and is_first:
                self.policy.zero_grad()
                self._torn = False

    @contextmanager
    def _call(self, batch: Rollouts, **settings: object) -> Iterator[Union]:
        """Checks this rank's rows, and gives those of all ranks."""
        with together():
            self._check(batch)
        agree(**settings)
        union = Union(batch, media=True)
        self.tokens_by_rank = np.zeros(world_size())
        with union.naming_own_rows():
            yield union

    def _check(self, batch: Rollouts) -> None:
        if self._spread is None and (world_size() > 1 or sharding_of(self.policy)):
            raise ValueError("This learner was made before the ranks joined, or its policy was sharded. Make it after.")
        if not isinstance(batch, Rollouts):
            raise ValueError(f"Expected Rollouts, not a {type(batch).__name__}. Make them with `Rollouts.from_rows`.")
        if 0 in (temperatures := batch.column("temperature")):
            raise ValueError(
                f"Row {temperatures.index(0)}: `temperature` is 0. Greedy samples have no probabilities to score "
                "or train on; sample at a positive temperature."
            )
        self.policy.check(batch)

    def _run(self, union: Union, request: Request, wanted: np.ndarray) -> tuple[dict[str, Tensor], int]:
        """The [N] outputs for the rows that are `wanted` ([R], not 0), and the number of tokens computed."""
        rows = np.flatnonzero(wanted)
        tokens: int | np.ndarray
        if self._spread is None:
            outputs, tokens = run_passes(self.policy, request, rows, self.max_tokens)
        else:
            outputs, tokens = self._spread.run(union, request, rows, self.max_tokens)
        self.tokens_by_rank += tokens
        return outputs, round(np.sum(tokens))

    def _objective(
        self, batch: Rollouts, loss: Loss, score: Callable[[set[str]], Mapping[str, Tensor]], on_policy: bool
    ) -> Objective:
        if isinstance(loss, Loss) and self.policy.value_head is None:
            for _, term in loss.terms:
                if "new_values" in term.needs:
                    raise ValueError(f"{type(term).__name__} needs values. Load the policy with `value_head=True`.")
        return Objective(loss, batch, score=score, on_policy=on_policy, skip_zero_advantage=self.skip_zero_advantage)

    def _forward_backward(
        self, union: Union, batch: Rollouts, loss: Loss, on_policy: bool, statistics: dict[str, PerToken] | None = None
    ) -> dict[str, float]:
        spent = []

        def run(request: Request, rows: np.ndarray) -> dict[str, Tensor]:
            outputs, tokens = self._run(union, request, rows)
            spent.append(tokens)
            return outputs

        def scaled_loss(index: np.ndarray, outputs: Mapping[str, Tensor]) -> Tensor:
            return objective.value(index, outputs) * self._loss_scale.value

        objective = self._objective(
            batch, loss, lambda outputs: run(Request.over(batch, outputs), batch.scored_counts), on_policy
        )
        request = Request.over(batch, objective.outputs, loss=scaled_loss, whole_rows=objective.needs_whole_rows)
        with self._accumulating():
            outputs = run(request, objective.computed)
            metrics, per_token = objective.report(outputs)
        if not math.isfinite(metrics["loss"]):
            # A clip or a `where` can hide that from the gradient, and the step must be skipped all the same.
            for gradient in whole_gradients([parameter for _, parameter in self.policy.trainable()]):
                gradient.fill_(math.nan)
        if "log_probs" in outputs and batch.has("rollout_log_probs").any():
            metrics |= diagnostics(batch, objective.computed, outputs["log_probs"])
        if statistics is not None:
            statistics.update({name: _own(union, values) for name, values in per_token.items()})
        return metrics | {"tokens/computed": float(sum(spent))}

    def _ready_for_steps(self, union: Union, loss: Loss) -> tuple[Rollouts, int]:
        """Before the first of several steps: meets any error in the whole batch, and fixes the old log-probs."""
        batch, reads_all = union.batch, []

        def pretend(outputs: set[str]) -> dict[str, Tensor]:
            reads_all.append(True)
            return {name: torch.zeros(len(batch.scored_rows)) for name in outputs}

        objective = self._objective(batch, loss, pretend, on_policy=True)
        lacking = ~batch.has("old_log_probs") & (batch.scored_counts > 0 if reads_all else objective.computed)
        if not (lacking.any() and any("old_log_probs" in term.needs for _, term in loss.terms)):
            return batch, 0
        outputs, spent = self._run(union, Request.over(batch, ["log_probs"]), lacking)
        old = zip(lacking, batch.spread(outputs["log_probs"].numpy()), batch.column("old_log_probs"), strict=True)
        return batch.with_columns(old_log_probs=[scored if lacks else given for lacks, scored, given in old]), spent


def _check_settings(
    policy: Any, optimizer: Any, scheduler: Any, max_grad_norm: float | None, max_tokens: int | None, team: int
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
    if max_tokens is not None:
        _positive("max_tokens", max_tokens)
    if world_size() % _positive("sequence_parallel", team):
        raise ValueError(
            f"`sequence_parallel` is {team}, which must divide the number of ranks, {world_size()}. "
            "Start the program with `torchrun`, and call `sapwood.distributed.start()` first."
        )


def _positive(name: str, value: int) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"`{name}` must be a whole number, 1 or more, not {value!r}.")
    return int(value)


def _outline(loss: Any) -> Any:
    """What can be compared between ranks: a user's term may hold functions and tensors."""
    if world_size() == 1 or not isinstance(loss, Loss):
        return type(loss).__name__
    settings = ({"term": term.name, "coefficient": coefficient} | vars(term) for coefficient, term in loss.terms)
    # Unlike processors may round a coefficient that adapts differently.
    return [
        {
            name: float(f"{x:.6g}") if isinstance(x, float) else x
            for name, x in one.items()
            if isinstance(x, int | float | str)
        }
        for one in settings
    ]


def _own(union: Union, scored: np.ndarray) -> PerToken:
    """This rank's rows of the union's [N] values."""
    return PerToken(torch.tensor(row) for row in union.batch.spread(scored.astype(np.float32))[union.own])


def _path(folder: str | PathLike[str]) -> Path:
    return Path(folder).expanduser().resolve()

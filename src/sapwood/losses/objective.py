"""A loss bound to one whole batch.

All that depends on the whole batch is fixed here, before any pass: each token's weight, each term's constants and
the rows worth computing. Passes then only add. An index here is a place among the batch's N scored tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.upload import upload
from sapwood.losses.aggregation import count, token_weights
from sapwood.losses.base import Loss, Term
from sapwood.losses.columns import Columns
from sapwood.losses.tokens import Tokens
from sapwood.rollouts import Rollouts

MODEL_OUTPUTS = ("log_probs", "entropy", "new_values")
Outputs = Mapping[str, Tensor]


@dataclass
class _Bound:
    name: str
    coefficient: float
    term: Term
    covered: np.ndarray  # [N] bool
    constants: dict[str, Tensor] = field(default_factory=dict)  # each [N]
    checked: set[str] = field(default_factory=set)  # columns known to be on all the covered tokens


class Objective:
    """`score` gives the model's outputs for all N tokens, without gradient; it is called only if a term's
    `prepare` reads them. With `on_policy`, rows that have no `old_log_probs` take the current log-probs."""

    def __init__(
        self,
        loss: Loss,
        batch: Rollouts,
        *,
        score: Callable[[set[str]], Outputs] | None = None,
        on_policy: bool = False,
        skip_zero_advantage: bool = True,
    ) -> None:
        if not isinstance(loss, Loss):
            raise ValueError(f"The loss must be a sapwood loss such as `losses.PPO()`, not {loss!r}.")
        self.batch = batch
        self._score, self._scores = score, dict[str, Tensor]()
        self._on_policy = on_policy
        self._columns = Columns(batch)
        self._placed: dict[tuple[int, torch.device], Tensor] = {}
        terms = [term for _, term in loss.terms]
        #: The model outputs that some term reads, and whether a pass must present whole rows at once.
        self.outputs = {name for term in terms for name in term.needs if name in MODEL_OUTPUTS}
        self.outputs |= {"log_probs" for term in terms if term.reads_log_probs}
        self.needs_whole_rows = any(term.scope != "token" for term in terms)

        self._bound = [
            _Bound(name, coefficient, term, np.ones(len(batch.scored_rows), bool))
            for name, (coefficient, term) in zip(loss.names, loss.terms, strict=True)
        ]
        for bound in self._bound:
            self._check(bound)
        #: [R] bool: the rows that must go through the model.
        self.computed = self._rows_to_compute(skip_zero_advantage)
        for bound in self._bound:
            self._prepare(bound)

    def value(self, index: np.ndarray, outputs: Outputs) -> Tensor:
        """What the tokens at `index` add to the loss, given the model's outputs for them."""
        total = next(iter(outputs.values())).new_zeros((), dtype=torch.float64)
        for bound in self._bound:
            if (tokens := self._view(bound, index, outputs, bound.term.scope == "row")) is not None:
                total = total + bound.coefficient * weighted_sum(bound.term, tokens, tokens["_weights"])
        return total

    def report(self, outputs: Outputs) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """The loss and metrics, and the [N] statistics behind them, from [N] outputs (any, on skipped rows)."""
        index = np.flatnonzero(self.computed[self.batch.scored_rows])
        outputs = {name: output.detach().cpu()[index] for name, output in outputs.items()}
        metrics = {"loss": 0.0, "tokens/scored": float(len(self.batch.scored_rows))}
        statistics = {}
        for bound in self._bound:
            tokens = self._view(bound, index, outputs, whole_rows=True)
            value = 0.0 if tokens is None else float(weighted_sum(bound.term, tokens, tokens["_weights"]))
            metrics["loss"] += bound.coefficient * value
            metrics[f"{bound.name}/loss"] = value
            for key, statistic in ({} if tokens is None else bound.term.metrics(tokens)).items():
                name = f"{bound.name}/{key}"
                metrics[name] = float(statistic.double().mean())
                if statistic.ndim:
                    statistics[name] = np.zeros(len(bound.covered))
                    statistics[name][index[bound.covered[index]]] = statistic.double().numpy()
        return metrics, statistics

    def _check(self, bound: _Bound) -> None:
        term, everything = bound.term, np.arange(len(bound.covered))
        for name, flag in term.conditions:
            self._require(bound, name)
            bound.covered &= (self._columns[name].numpy() != 0) == flag
        tokens = self._view(bound, everything, None, whole_rows=True)
        if tokens is not None and (covered := term.covers(tokens)) is not None:
            bound.covered[np.flatnonzero(bound.covered)] = covered.bool().numpy()
        for name in (*term.needs, *(name for name in term.uses if self._columns.present(name)[bound.covered].any())):
            self._require(bound, name)

    def _require(self, bound: _Bound, name: str) -> None:
        if name in MODEL_OUTPUTS or name in bound.constants or name in bound.checked:
            return
        # Only a term that declares `old_log_probs` has them fixed for it before the first of several steps.
        if not (name == "old_log_probs" and self._on_policy and name in bound.term.needs):
            self._columns.require(name, type(bound.term).__name__, bound.covered)
        bound.checked.add(name)

    def _rows_to_compute(self, skip_zero_advantage: bool) -> np.ndarray:
        contributes = np.zeros(len(self.batch.scored_rows), bool)
        for bound in self._bound:
            vanishes = skip_zero_advantage and bound.term.vanishes_at_zero_advantage
            contributes |= bound.covered & (self._columns["advantages"].numpy() != 0 if vanishes else True)
        return np.bincount(self.batch.scored_rows[contributes], minlength=len(self.batch)) > 0

    def _prepare(self, bound: _Bound) -> None:
        term, size = bound.term, len(bound.covered)
        tokens = self._view(bound, np.arange(size), None, whole_rows=True)
        if tokens is None:
            return
        covered = torch.from_numpy(bound.covered)
        weights = token_weights(term.aggregate, term.norm_length, count(tokens.row, tokens.episode))
        bound.constants["_weights"] = weights.new_zeros(size).masked_scatter(covered, weights)
        for name, values in term.prepare(tokens).items():
            if values.shape != weights.shape:
                raise ValueError(f"{type(term).__name__}.prepare must give `{name}` one value per token.")
            bound.constants[name] = values.new_zeros(size).masked_scatter(covered, values.detach())

    def _view(self, bound: _Bound, index: np.ndarray, outputs: Outputs | None, whole_rows: bool) -> Tokens | None:
        """The term's share of the tokens at `index`, or None if it has none. No `outputs`: score when asked."""
        share = np.flatnonzero(bound.covered[index])
        if not len(share):
            return None
        device = torch.device("cpu") if outputs is None else next(iter(outputs.values())).device
        on_device = upload(index[share], device)

        def fetch(name: str) -> Tensor:
            if name in MODEL_OUTPUTS:
                if name not in self.outputs:
                    raise ValueError(f"{type(bound.term).__name__} reads `{name}`, so it must list it in `needs`.")
                if outputs is None:
                    return self._scored_first(name)[on_device].double()
                return (outputs[name] if len(share) == len(index) else outputs[name][upload(share, device)]).double()
            self._require(bound, name)
            whole = bound.constants[name] if name in bound.constants else self._columns[name]
            values = self._place(whole, device)[on_device]
            if name == "old_log_probs" and self._on_policy and not self.batch.has(name).all():
                return torch.where(values.isnan(), fetch("log_probs").detach(), values)
            return values

        return Tokens(fetch, fetch("row") if whole_rows else None, len(self.batch), bound.checked)

    def _scored_first(self, name: str) -> Tensor:
        if self._score is None:
            raise ValueError("This loss needs the current scores of the whole batch before its gradient.")
        self._scores = self._scores or {key: x.detach().cpu() for key, x in self._score(self.outputs).items()}
        return self._scores[name]

    def _place(self, whole: Tensor, device: torch.device) -> Tensor:
        if (key := (id(whole), device)) not in self._placed:
            self._placed[key] = upload(whole, device)
        return self._placed[key]


def weighted_sum(term: Term, tokens: Tokens, weights: Tensor) -> Tensor:
    losses = term.per_token(tokens)
    if losses.shape != weights.shape:
        raise ValueError(
            f"{type(term).__name__}.per_token returned shape {list(losses.shape)} for {len(weights)} tokens."
        )
    return (losses * weights).sum()

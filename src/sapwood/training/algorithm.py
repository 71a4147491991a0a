"""From scored rollouts to an update: the filters, columns, advantages and loss of a training step."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from sapwood import advantages, losses
from sapwood.config.schema import KL, Filter
from sapwood.distributed import all_gather
from sapwood.errors import suggest
from sapwood.losses.kl import ESTIMATORS, LOSSES
from sapwood.rollouts import Rollouts
from sapwood.training.objectives import Estimator
from sapwood.training.scoring import ScoringPasses

_VERLS_ESTIMATORS: dict[str, dict[str, Any]] = {
    "kl": {"estimator": "k1"},
    "mse": {"estimator": "k2"},
    "low_var_kl": {"estimator": "k3", "cap": 10.0},
}


class Algorithm:
    """A loss, an advantage `estimator`, and the `[kl]` and `[filter]` sections.

    `extra_needs` names columns that the estimator reads but does not declare. An algorithm never changes: the KL
    coefficient, which may, is the run's state, and comes as an argument.
    """

    def __init__(
        self,
        loss: losses.Loss,
        estimator: Estimator | None = None,
        *,
        extra_needs: Iterable[str] = (),
        kl: KL | None = None,
        filters: Filter | None = None,
    ) -> None:
        kl = kl or KL()
        if kl.target is not None and not kl.coefficient:
            raise ValueError("`kl.target` needs a `kl.coefficient` above 0 to start from.")
        self._loss = loss
        self._estimator = estimator
        self._filters = filters or Filter()
        self._kl = kl
        self._kl_in_reward = kl.coefficient > 0 and kl.into == "reward"
        self._kl_options = _kl_options(kl)

        self._loss_needs = {name for _, term in self.loss(kl.coefficient).terms for name in term.needs}
        #: The columns to supply. The learner makes a loss's own `old_log_probs`, often with no extra pass.
        self.needs = set(extra_needs) | (self._loss_needs - {"old_log_probs"})
        if self._kl_in_reward:
            self.needs |= {"old_log_probs", "ref_log_probs"}
        if estimator is not None:
            self.needs |= set(advantages.declaration(estimator).needs)

    @property
    def compares_groups(self) -> bool:
        return self._estimator is not None and advantages.declaration(self._estimator).compares_groups

    @property
    def has_reference(self) -> bool:
        return "ref_log_probs" in self.needs

    @property
    def learns_from_rewards(self) -> bool:
        return self._estimator is not None and "teacher_log_probs" not in self.needs

    def loss(self, kl_coefficient: float = 0.0) -> losses.Loss:
        if not kl_coefficient or self._kl_in_reward:
            return self._loss
        _, main = self._loss.terms[0]
        kl = losses.KL(**self._kl_options, aggregate=main.aggregate, norm_length=main.norm_length)
        return self._loss + kl_coefficient * kl

    def filter(self, batch: Rollouts, *, is_first: bool = True) -> Rollouts:
        """The groups worth training on. A run's first batch must have `filter.reward`; a later one may lack it."""
        column = "reward" if self._filters.reward is None else _reward_column(batch, self._filters.reward, is_first)
        if column is None:
            return batch[:0]
        if self._filters.uniform:
            batch = advantages.drop_uniform_groups(batch, column=column)
        if bounds := self._filters.model_dump(include={"low", "high"}, exclude_none=True):
            batch = advantages.keep_groups(batch, **bounds, column=column)
        return batch

    def prepare(
        self, batch: Rollouts, scoring: ScoringPasses, *, kl_coefficient: float = 0.0, on_policy: bool = True
    ) -> tuple[Rollouts, dict[str, float]]:
        """The batch with all that the loss reads, and the metrics of its KL. Columns that it has already are kept."""
        if not on_policy and "rollout_log_probs" not in self._loss_needs:
            # With no correction for it, the policy that wrote the rollouts is the one to take ratios against.
            batch = _filled(batch, "old_log_probs", batch.column("rollout_log_probs"))
        lacking_here = {name for name in {*self.needs, "advantages"} if not batch.has(name).all()}
        lacking = set().union(*all_gather(lacking_here))
        batch = _with_scores(batch, lacking, scoring)

        metrics = {"kl/coefficient": kl_coefficient} if kl_coefficient else {}
        if {"old_log_probs", "teacher_log_probs"} <= self.needs:
            metrics["teacher/kl"] = advantages.mean_kl(batch.with_columns(ref_log_probs=batch["teacher_log_probs"]))
        if self._kl_in_reward:
            metrics["kl/mean"] = advantages.mean_kl(batch, **self._kl_options)
            batch = advantages.kl_penalty(batch, kl_coefficient, **self._kl_options)
        if self._estimator is not None and "advantages" in lacking:
            batch = self._estimator(batch)
        if self._filters.mask_truncated:
            batch = advantages.mask_truncated(batch)
        return batch, metrics

    def next_kl_coefficient(self, coefficient: float, metrics: Mapping[str, Any]) -> float:
        """Steered towards `kl.target`, if there is one, by a step's metrics."""
        observed = metrics.get("kl/mean", math.nan)
        if self._kl.target is None or not math.isfinite(observed):
            return coefficient
        controller = losses.AdaptiveKL(coefficient=coefficient, target=self._kl.target, horizon=self._kl.horizon)
        return controller.updated(observed, int(metrics["episodes"])).coefficient


def _kl_options(kl: KL) -> dict[str, Any]:
    """The `estimator` and its `cap`, which the loss and the penalty in the reward both take."""
    name = kl.estimator or ("k1" if kl.into == "reward" else "k3")
    known = [*(ESTIMATORS if kl.into == "reward" else LOSSES), *_VERLS_ESTIMATORS]
    if name not in known:
        raise ValueError(f"`kl.estimator` cannot be {name!r:.60} in the {kl.into}. Choose from: {', '.join(known)}.")
    return _VERLS_ESTIMATORS.get(name, {"estimator": name})


def _reward_column(batch: Rollouts, name: str, required: bool) -> str | None:
    """The column of a function's `NAME`, or of a dict's `NAME/KEY` or bare `KEY`. None if no rank has it."""
    own = [column.removeprefix("reward/") for column in batch.columns if column.startswith("reward/")]
    known = sorted(set().union(*all_gather(own)))
    found = [name] if name in known else [other for other in known if other.partition("/")[2] == name]
    if len(found) > 1:
        raise ValueError(f"`filter.reward` is `{name}`, which several rewards give. {suggest('', found)}")
    if not found and required and any(all_gather(len(batch))):
        raise ValueError(f"`filter.reward` is `{name}`, which no reward gives. {suggest(name, known)}")
    return f"reward/{found[0]}" if found else None


def _with_scores(batch: Rollouts, lacking: set[str], scoring: ScoringPasses) -> Rollouts:
    """Fills those of the `lacking` columns that a model gives, with one pass of each model."""
    if "values" in lacking and scoring.critic is not None:
        batch = _filled(batch, "values", scoring.by_critic(batch))
        lacking = lacking - {"values"}
    if lacking & {"old_log_probs", "values", "old_entropy", "sum_pi_squared"}:
        scores = scoring.by_policy(batch, entropy="old_entropy" in lacking, sum_pi_squared="sum_pi_squared" in lacking)
        batch = _filled(batch, "old_log_probs", scores.log_probs)  # they come free, and may save the learner a pass
        others = {"values": scores.values, "old_entropy": scores.entropy, "sum_pi_squared": scores.sum_pi_squared}
        for column, values in others.items():
            if column in lacking:
                batch = _filled(batch, column, values)
    for column in scoring.frozen:
        if column in lacking:
            batch = _filled(batch, column, scoring.by_frozen(column, batch).log_probs)
    return batch


def _filled(batch: Rollouts, column: str, values: Any) -> Rollouts:
    """With `values` in the rows that have no `column` of their own."""
    pairs = zip(batch.column(column), values, strict=True)
    return batch.with_columns(**{column: [value if own is None else own for own, value in pairs]})

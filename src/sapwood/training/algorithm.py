"""From scored rollouts to an update: the filters, columns, advantages and loss that the settings ask for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sapwood import advantages, correction, losses
from sapwood.config import Choice, Config
from sapwood.config.project import check_options, construct
from sapwood.distributed import all_gather
from sapwood.learner import Learner
from sapwood.rollouts import Rollouts

# What an estimator reads beside the rewards. A user's own says so with `advantage.needs`.
_ESTIMATOR_NEEDS: dict[Any, tuple[str, ...]] = {
    advantages.gae: ("values",),
    advantages.distill: ("old_log_probs", "teacher_log_probs"),
    advantages.jsd: ("old_log_probs", "teacher_log_probs"),
    advantages.token_baseline: ("old_log_probs", "sum_pi_squared"),
}
# The columns that the policy's own scores fill, by their names there.
_FROM_POLICY = {
    "old_log_probs": "log_probs",
    "values": "values",
    "old_entropy": "entropy",
    "sum_pi_squared": "sum_pi_squared",
}


class Algorithm:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.kl_coefficient = config.kl.coefficient
        self._kl_in_reward = config.kl.coefficient > 0 and config.kl.into == "reward"
        self._estimator = config.kl.estimator or ("k1" if config.kl.into == "reward" else "k3")
        if config.kl.target is not None and not config.kl.coefficient:
            raise ValueError("`kl.target` needs a `kl.coefficient` above 0 to start from.")
        construct(losses.KL, {"estimator": self._estimator}, "kl.estimator")

        self._loss = self._build_loss(config.loss, "loss", self._corrections())
        for name, term in config.terms.items():
            named = term if term.name is not None else term.model_copy(update={"name": name})
            loss = self._build_loss(named, f"terms.{name}", {})
            self._loss = self._loss + term.weight * loss if term.weight else self._loss
        self._advantage, self.compares_groups, needs = self._build_advantage()
        needs |= {"old_log_probs", "ref_log_probs"} if self._kl_in_reward else set()
        self._loss_needs = {name for _, term in self.loss.terms for name in term.needs}
        #: The columns to supply. The learner makes a loss's own `old_log_probs`, often with no extra pass.
        self.needs = needs | (self._loss_needs - {"old_log_probs"})
        if "teacher_log_probs" in self.needs and config.teacher.model is None and config.data.rollouts is None:
            raise ValueError('`teacher.model` is missing. Name the model to learn from under [teacher]: model = "...".')
        if self.needs & {"values", "new_values"} and not config.policy.value_head:
            raise ValueError("This loss or advantage needs a critic. Set `policy.value_head = true`.")

    @property
    def loss(self) -> losses.Loss:
        if not self.kl_coefficient or self._kl_in_reward:
            return self._loss
        first = self._loss.terms[0][1]
        kl = losses.KL(self._estimator, aggregate=first.aggregate, norm_length=first.norm_length)
        return self._loss + self.kl_coefficient * kl

    @property
    def has_reference(self) -> bool:
        return "ref_log_probs" in self.needs

    @property
    def learns_from_rewards(self) -> bool:
        return self._advantage is not None and "teacher_log_probs" not in self.needs

    def _corrections(self) -> dict[str, Any]:
        kinds = {"reweight": correction.Reweight, "reject": correction.Reject}
        given = self.config.correction.model_dump(exclude_none=True)
        rules = [construct(kinds[name], options, f"correction.{name}") for name, options in given.items()]
        return {"correction": rules} if rules else {}

    def _build_loss(self, choice: Choice, key: str, extra: dict[str, Any]) -> losses.Loss:
        found, options = self.config.project.load(choice.name, f"{key}.name", losses.NAMED), choice.options | extra
        if options.get("aggregate") == "seq-mean-token-sum-norm":
            options.setdefault("norm_length", self.config.sampling.max_new_tokens)
        if isinstance(found, losses.Loss) and options:
            raise ValueError(f"`{key}.name` is a finished loss, so it cannot take {', '.join(options)}.")
        loss = construct(found, options, key) if callable(found) else found
        if not isinstance(loss, losses.Loss):
            raise ValueError(f"`{key}.name` must give a loss, such as a subclass of `losses.Term`, not {loss!r:.60}.")
        return loss

    def _build_advantage(self) -> tuple[Callable[[Rollouts], Rollouts] | None, bool, set[str]]:
        choice = self.config.advantage
        if choice.name is None:
            return None, False, set(choice.needs)
        function = self.config.project.load(choice.name, "advantage.name", advantages.NAMED)
        if not callable(function):
            raise ValueError(f"`advantage.name` must be a function from Rollouts to Rollouts, not {function!r:.60}.")
        check_options(function, choice.options, "advantage", given=1)
        estimator, known = partial(function, **choice.options), getattr(function, "func", function)
        if function in advantages.NAMED.values():
            construct(partial(function, Rollouts()), choice.options, "advantage")  # refuses bad values now
        compares = any(advantages.NAMED[name] is function for name in advantages.NEED_GROUPS)
        return estimator, compares, {*choice.needs, *_ESTIMATOR_NEEDS.get(known, ())}

    def check_groups(self) -> None:
        """For rollouts that are sampled in groups of `sampling.n`."""
        if self.config.sampling.n == 1 and (self.compares_groups or self.config.filter.uniform):
            raise ValueError(
                f"`sampling.n` is 1, but `{self.config.algorithm}` compares a prompt's samples with each other, so "
                "it would learn nothing. Set `sampling.n` to 2 or more, or use the algorithm `reinforce++` or `ppo`."
            )

    def filter(self, batch: Rollouts) -> Rollouts:
        settings = self.config.filter
        batch = advantages.drop_uniform_groups(batch) if settings.uniform else batch
        bounds = settings.model_dump(include={"low", "high"}, exclude_none=True)
        return advantages.keep_groups(batch, **bounds) if bounds else batch

    def prepare(
        self, batch: Rollouts, learner: Learner, frozen: dict[str, Learner], on_policy: bool
    ) -> tuple[Rollouts, dict[str, float]]:
        """Adds what the loss reads and the batch lacks. `frozen` holds the model behind each column that needs one."""
        if not on_policy and "rollout_log_probs" not in self._loss_needs:
            # With no correction for it, the policy that wrote the rollouts is the one to take ratios against.
            batch = _filled(batch, "old_log_probs", batch.column("rollout_log_probs"))
        lacking = set().union(*all_gather({name for name in {*self.needs, "advantages"} if not batch.has(name).all()}))
        if lacking & _FROM_POLICY.keys():
            scores = learner.score(batch, "old_entropy" in lacking, sum_pi_squared="sum_pi_squared" in lacking)
            for column in {"old_log_probs", *lacking} & _FROM_POLICY.keys():
                batch = _filled(batch, column, getattr(scores, _FROM_POLICY[column]))
        for column, model in frozen.items():
            batch = _filled(batch, column, model.score(batch).log_probs) if column in lacking else batch
        metrics = {"kl/coefficient": self.kl_coefficient} if self.kl_coefficient else {}
        if {"old_log_probs", "teacher_log_probs"} <= self.needs:
            metrics["teacher/kl"] = advantages.mean_kl(batch.with_columns(ref_log_probs=batch["teacher_log_probs"]))
        if self._kl_in_reward:
            metrics["kl/mean"] = advantages.mean_kl(batch, self._estimator)
            batch = advantages.kl_penalty(batch, self.kl_coefficient, self._estimator)
        if self._advantage is not None and "advantages" in lacking:
            batch = self._advantage(batch)
        return batch, metrics

    def adapt(self, metrics: dict[str, Any]) -> None:
        """Steers the KL coefficient towards its target."""
        kl = self.config.kl
        if kl.target is not None and math.isfinite(observed := metrics.get("kl/mean", math.nan)):
            controller = losses.AdaptiveKL(coefficient=self.kl_coefficient, target=kl.target, horizon=kl.horizon)
            self.kl_coefficient = controller.updated(observed, int(metrics["episodes"])).coefficient


def _filled(batch: Rollouts, column: str, values: Any) -> Rollouts:
    given = zip(batch.column(column), values, strict=True)
    return batch.with_columns(**{column: [value if own is None else own for own, value in given]})


def build_learner(config: Config, policy: Any) -> Learner:
    optim = config.optim
    settings = optim.model_dump(include={"lr", "betas", "eps", "weight_decay"})
    return Learner(
        policy,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, fused=True, **settings),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: _rate(config, done)),
        max_grad_norm=optim.max_grad_norm or None,
        max_tokens=config.update.max_tokens,
        sequence_parallel=config.update.sequence_parallel,
        seed=config.seed,
        **config.update.model_dump(include={"mesh", "offload"}, exclude_defaults=True),
    )


_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def _rate(config: Config, optimiser_steps: int) -> float:
    """The share of `optim.lr` for the next optimiser step, of which a training step may take several."""
    per_step = config.update.epochs * min(config.update.minibatches, config.sampling.prompts)
    warmup, total = config.optim.warmup_steps * per_step, config.steps * per_step
    if optimiser_steps < warmup:
        return (optimiser_steps + 1) / warmup
    return _DECAYS[config.optim.schedule](min(1.0, (optimiser_steps - warmup) / max(1, total - warmup)))

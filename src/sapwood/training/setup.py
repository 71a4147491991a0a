"""Putting a run's parts together from its settings, and checking that they fit each other."""

from pathlib import Path
from typing import Any

import torch

from sapwood.config import Config
from sapwood.learner import Learner
from sapwood.loading import load_policy
from sapwood.policies import Policy
from sapwood.tasks import Task
from sapwood.tasks.agent import AgentTask
from sapwood.tasks.prompts import Prompts
from sapwood.tasks.rollout_file import EvaluatedRolloutFile, RolloutFile
from sapwood.tasks.supervised import Chats, Pairs
from sapwood.training.algorithm import Algorithm
from sapwood.training.learners import split_loss
from sapwood.training.monitor import Monitor, MonitorMemory, RunFacts
from sapwood.training.objectives import build_estimator, build_loss, decoupled

_TASKS = {"prompts": Prompts, "chats": Chats, "pairs": Pairs}


def build_algorithm(config: Config) -> Algorithm:
    project = config.project
    loss = build_loss(
        config.loss, config.terms, config.correction, max_new_tokens=config.sampling.max_new_tokens, project=project
    )
    if config.sampling.lag:
        loss = decoupled(loss)
    estimator = build_estimator(config.advantage, project)
    algorithm = Algorithm(loss, estimator, extra_needs=config.advantage.needs, kl=config.kl, filters=config.filter)
    if "teacher_log_probs" in algorithm.needs and config.teacher.model is None and config.data.rollouts is None:
        raise ValueError('`teacher.model` is missing. Name the model to learn from under [teacher]: model = "...".')
    if config.critic.model is not None:
        split_loss(loss)
        if config.policy.value_head:
            raise ValueError("`critic.model` and `policy.value_head` each give the run a critic. Keep one.")
    elif algorithm.needs & {"values", "new_values"} and not config.policy.value_head:
        raise ValueError("This loss or advantage needs a critic. Set `policy.value_head = true`, or `critic.model`.")
    return algorithm


def build_task(config: Config, folder: Path, compares_groups: bool) -> Task:
    kind = config.project.load(config.task.name or "prompts", "task.name", _TASKS)
    if config.data.rollouts is not None and kind in _TASKS.values():
        kind = RolloutFile if config.data.eval is None else EvaluatedRolloutFile
    if config.agent.function is not None and kind is Prompts:
        kind = AgentTask
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise ValueError(f"`task.name` must name a subclass of `sapwood.tasks.Task`, not {kind!r:.60}.")
    _refuse_unhonoured(config, kind)
    if kind.on_policy and config.sampling.n == 1 and (compares_groups or config.filter.uniform):
        raise ValueError(
            f"`sampling.n` is 1, but `{config.algorithm}` compares a prompt's samples with each other, so "
            "it would learn nothing. Set `sampling.n` to 2 or more, or use the algorithm `reinforce++` or `ppo`."
        )
    task = kind(config, folder)
    if isinstance(task, RolloutFile) and compares_groups:
        task.check_groups()
    return task


def _refuse_unhonoured(config: Config, kind: type[Task]) -> None:
    sampling = config.sampling
    is_set = {
        "agent.function": config.agent.function is not None,
        "sampling.lag": sampling.lag > 0,
        "sampling.routed_experts": sampling.routed_experts,
        "sampling.top_k": sampling.top_k > 0,
        "sampling.top_p": sampling.top_p < 1,
        "sampling.vllm": sampling.sampler == "vllm",
    }
    for key in is_set:
        if is_set[key] and key not in kind.honours:
            raise ValueError(
                f"`{key}` is for runs that sample from a language model on prompts, and the task `{kind.__name__}` "
                "does not act on it. Leave it out."
            )


def build_monitor(config: Config, algorithm: Algorithm, memory: MonitorMemory) -> Monitor:
    facts = RunFacts(
        steps=config.steps,
        max_new_tokens=config.sampling.max_new_tokens,
        learns_from_rewards=algorithm.learns_from_rewards,
        compares_groups=algorithm.compares_groups,
        one_optimizer_step=config.update.epochs == config.update.minibatches == 1,
        reweights=config.correction.reweight is not None or config.sampling.lag > 0,
    )
    return Monitor(facts, config.log.ignore, memory)


def frozen_models(config: Config, task: Task, policy: Policy, has_reference: bool) -> dict[str, Learner]:
    """The models that only score, by the column that each fills."""
    frozen = {}
    if has_reference:
        frozen["ref_log_probs"] = Learner(policy.reference(), **config.update.learner_options())
    if config.teacher.model is not None and task.teacher is not None:
        _check_vocabulary("teacher.model", task.teacher.policy.tokenizer, policy.tokenizer)
        frozen["teacher_log_probs"] = task.teacher
    return frozen


def load_critic(config: Config, policy: Policy) -> Policy | None:
    """`critic.model` with a value head, and with the run's `[policy]` and `[lora]` settings."""
    if config.critic.model is None:
        return None
    if policy.actions is not None:
        raise ValueError("`critic.model` is for language models. For a robot, set `policy.value_head = true`.")
    if isinstance(config.model, torch.nn.Module) and config.critic.model is config.model:
        raise ValueError("`critic.model` is the same object as `model`, and both are trained in place. Pass a copy.")
    options: dict[str, Any] = config.policy_options() | {"revision": config.critic.revision, "value_head": True}
    with config.project.model(config.critic.model, "critic.model") as source:
        # A critic never reaches the vocabulary head, which then needs no gradient and no optimiser state.
        critic = load_policy(source, trainable=lambda name: not name.startswith("lm_head."), **options)
    _check_vocabulary("critic.model", critic.tokenizer, policy.tokenizer)
    return critic


def _check_vocabulary(key: str, theirs: Any, policys: Any) -> None:
    if theirs is None or policys is None:
        return
    if not policys.get_vocab().items() <= theirs.get_vocab().items():
        raise ValueError(f"`{key}` has another vocabulary than `model`, so it cannot score its tokens.")

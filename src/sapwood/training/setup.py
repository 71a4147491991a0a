"""Putting a run's parts together."""

from pathlib import Path
from typing import Any

from sapwood.config import Config
from sapwood.learner import DamagedCheckpoint, Learner
from sapwood.loading import load_policy
from sapwood.policies import Policy
from sapwood.tasks import Task
from sapwood.tasks.prompts import Prompts
from sapwood.tasks.recorded import Recorded
from sapwood.tasks.written import Chats, Pairs
from sapwood.training.algorithm import Algorithm

_TASKS = {"prompts": Prompts, "chats": Chats, "pairs": Pairs}


def build_task(config: Config, folder: Path, algorithm: Algorithm) -> Task:
    kind = config.project.load(config.task.name or "prompts", "task.name", _TASKS)
    if config.data.rollouts is not None and kind in _TASKS.values():
        kind = Recorded
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise ValueError(f"`task.name` must name a subclass of `sapwood.tasks.Task`, not {kind!r:.60}.")
    if kind.on_policy:
        algorithm.check_groups()
    task = kind(config, folder)
    if isinstance(task, Recorded) and algorithm.compares_groups:
        task.check_groups()
    return task


def frozen_models(config: Config, policy: Policy, has_reference: bool) -> dict[str, Learner]:
    """The models that only score, by the column that each fills."""
    policies = {"ref_log_probs": policy.reference()} if has_reference else {}
    if config.teacher.model is not None:
        policies["teacher_log_probs"] = _teacher(config, policy)
    settings = config.update.model_dump(include={"max_tokens", "sequence_parallel"})
    return {column: Learner(frozen, **settings) for column, frozen in policies.items()}


def _teacher(config: Config, student: Policy) -> Policy:
    settings = config.policy.model_dump(include={"precision", "device", "trust_remote_code"})
    with config.project.model(config.teacher.model, "teacher.model") as source:
        teacher = load_policy(source, trainable=False, revision=config.teacher.revision, **settings)
    if teacher.tokenizer is not None and student.tokenizer is not None:
        theirs = teacher.tokenizer.get_vocab()
        if any(theirs.get(token) != number for token, number in student.tokenizer.get_vocab().items()):
            raise ValueError("`teacher.model` has another vocabulary than `model`, so it cannot score its tokens.")
    return teacher


def restore(learner: Learner, checkpoint: Path) -> dict[str, Any]:
    try:
        return learner.load(checkpoint)
    except DamagedCheckpoint as error:
        earlier = sorted(path.name for path in checkpoint.parent.glob("step-*") if path.name < checkpoint.name)
        cure = f"go on from {earlier[-1]}" if earlier else "start afresh"
        error.add_note(f"To {cure}, delete {checkpoint} and pass --resume again.")
        raise

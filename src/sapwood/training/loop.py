"""The training loop, and its steps."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from sapwood import distributed
from sapwood.config import Config
from sapwood.distributed import all_gather, on_shared_error, rank, together, world_size
from sapwood.learner import Learner
from sapwood.rollouts import Rollouts
from sapwood.runs.folder import Folder
from sapwood.runs.results import Run, format_interval
from sapwood.tasks import Draw, Task
from sapwood.training import measures
from sapwood.training.algorithm import Algorithm, build_learner
from sapwood.training.display import Display
from sapwood.training.resuming import Start, find_start, pinned, settings_of
from sapwood.training.setup import build_task, frozen_models, restore
from sapwood.training.signals import Stopped, deferred_signals
from sapwood.training.watch import Watch


def run(config: Config, out: Path | None, name: str, resume: bool, overwrite: bool) -> Run:
    began = time.perf_counter()
    distributed.start()
    with ExitStack() as stack:
        folder = Folder(out, name, resume, overwrite, stack)
        display, algorithm = Display(config, speaks=rank() == 0), Algorithm(config)
        with together():
            task = build_task(config, folder.path, algorithm)
        settings = settings_of(config, task, algorithm.has_reference)
        start = find_start(folder, settings) if resume else Start()
        if start.finished:
            folder.report()
            display.say(f"The run in {folder.path} has finished already.")
            return Run(folder.path)
        for change in start.changes:
            display.say(f"Changed since the run began: {change}.")
        trainer = Trainer(task, algorithm, folder, display, start, began)
        try:
            trainer.begin(settings, start, stack)
            trainer.train()
        except torch.OutOfMemoryError as error:
            error.add_note(
                f"Lower `update.max_tokens` ({trainer.learner.max_tokens}) or `sampling.max_new_tokens`, set "
                "`policy.activation_checkpointing = true`, use `lora`, or shard the model with torchrun."
            )
            raise
        return Run(folder.path, trainer.learner.policy)


@dataclass
class State:
    """What a checkpoint keeps beside the learner. With the seed, it fixes everything that is drawn afterwards."""

    step: int = 0
    draws: int = 0
    seconds: float = 0.0
    kl_coefficient: float = 0.0
    watch: dict[str, Any] = field(default_factory=dict)


class Trainer:
    def __init__(
        self, task: Task, algorithm: Algorithm, folder: Folder, display: Display, start: Start, began: float
    ) -> None:
        config = self.config = task.config = pinned(task.config, start.resolved)
        self.task, self.algorithm, self.folder, self.display, self._began = task, algorithm, folder, display, began
        set_seed(task.seed("weights"))
        policy = task.load_policy()
        if start.checkpoint is None or algorithm.has_reference:  # the reference is the warmed-up policy
            task.warm_up(policy)
        self.frozen = frozen_models(config, policy, algorithm.has_reference)
        self.learner: Learner = build_learner(config, policy)
        task.teacher = self.frozen.get("teacher_log_probs")
        self.state = State(kl_coefficient=algorithm.kl_coefficient)
        if start.checkpoint is not None:
            self.state = State(**restore(self.learner, start.checkpoint))
        algorithm.kl_coefficient = self.state.kl_coefficient
        self.watch = Watch(config, algorithm.learns_from_rewards, algorithm.compares_groups, **self.state.watch)
        self._saved_step, self._earlier_seconds = self.state.step, self.state.seconds
        self.evals: dict[int, dict[str, Any]] = {}
        self.warnings: dict[str, str] = {}

    def begin(self, settings: dict[str, Any], start: Start, stack: ExitStack) -> None:
        """Nothing in the folder changes until the model has loaded and the task has been tried."""
        policy, step = self.learner.policy, self.state.step
        if start.checkpoint is None:
            self.task.rehearse(self.learner)
        resolved = {"precision": policy.precision, "layout": policy.layout, "max_tokens": self.learner.max_tokens}
        record = {"settings": settings, "resolved": resolved, "measure": self.task.measure, "ranks": world_size()}
        logs = self.folder.begin(record, None if start.checkpoint is None else step)
        self.evals = {line["step"]: line for line in logs["evals"]}
        self.warnings = {line["key"]: line["message"] for line in logs["warnings"]}
        with together():
            self.display.connect(self.folder.path, record, step, stack)
        self.display.say(
            f"{f'Resuming after step {step}' if step else 'Training'} in {self.folder.path}: {self.config.algorithm}, "
            f"{policy.layout} layout, {policy.precision} on {policy.device.type}"
            + (f", {world_size()} ranks." if world_size() > 1 else ".")
        )
        self.warn({})

    def train(self) -> None:
        config, state = self.config, self.state
        self.evaluate()
        with deferred_signals() as received:
            with self.display.progress(state.step) as advance:
                while state.step < config.steps:
                    advance(self.step())
                    every = config.checkpoint.every
                    if every and (state.step % every == 0 or state.step == config.steps):
                        self.save()
                    self.stop_if_told(received())
                    self.evaluate()
                    self.stop_if_told(received())
            self.finish()

    def step(self) -> dict[str, Any]:
        config, times = self.config, [time.perf_counter()]
        with self.keeping_finished_steps():
            collected, batch, draws = self.collect()
            metrics = {"step": self.state.step + 1, **measures.describe(collected)}
            if config.log.entropy:
                metrics["entropy"] = measures.exact_entropy(self.learner, collected)
                metrics["entropy/kept"] = measures.exact_entropy(self.learner, batch)
            metrics |= {
                "groups/collected": measures.count_groups(collected),
                "groups/kept": measures.count_groups(batch),
            }
            times.append(time.perf_counter())
            batch, kl = self.algorithm.prepare(batch, self.learner, self.frozen, self.task.on_policy)
            times.append(time.perf_counter())
        update = config.update
        metrics |= kl | self.learner.update(
            batch, self.algorithm.loss, epochs=update.epochs, minibatches=update.minibatches
        )
        times.append(time.perf_counter())
        self.state.step, self.state.draws = self.state.step + 1, self.state.draws + draws
        self.algorithm.adapt(metrics)
        metrics |= measures.costs(
            metrics, measures.count_tokens(batch) * update.epochs, times, self.learner.policy.device
        )
        samples = [{"step": self.state.step} | sample for sample in measures.samples(collected, config.log.samples)]
        self.folder.append(metrics=[metrics], samples=samples)
        self.warn(self.watch.observe(metrics))
        return metrics

    def collect(self) -> tuple[Rollouts, Rollouts, int]:
        """All that the task gave, what the filters kept, and how many draws it took to fill the batch."""
        collected, kept = [], Rollouts()
        for index in range(self.state.draws, self.state.draws + 1 + self.config.filter.refills):
            set_seed(self.task.seed("draw", index, rank()))  # for users' code that draws from the global generators
            collected.append(batch := self.task.collect(self.learner, Draw(self.state.step + 1, index)))
            if self.config.reward.shuffle:
                batch = measures.shuffle_rewards(batch, self.task.seed("shuffle", index))
            kept = Rollouts.concat(kept, self.algorithm.filter(batch))
            if measures.count_groups(kept) >= self.config.sampling.prompts:
                break
        return Rollouts.concat(collected), kept, len(collected)

    def evaluate(self) -> None:
        """If it is due: before the first step, after the last, and every `eval.every`."""
        step, every = self.state.step, self.config.eval.every
        if step in self.evals or not (step in (0, self.config.steps) or (every and step % every == 0)):
            return
        set_seed(self.task.seed("evaluate", rank()))
        began = time.perf_counter()
        with self.keeping_finished_steps(), self.display.busy("Evaluating"):
            result = measures.summarise(self.task.evaluate(self.learner, step), self.config.log.samples)
        if result is not None:
            self.evals[step] = {"step": step, **result, "seconds": time.perf_counter() - began}
            self.folder.append(evals=[self.evals[step]])
            self.display.log(step, result, "eval/")
            when = f"after step {step}" if step else "before"
            self.display.say(f"Held-out {self.task.measure} {when}: {format_interval(result)}", "bold")
            self.warn({})

    def warn(self, found: dict[str, str]) -> None:
        """Says each of these, and of the task's warnings, once in a run."""
        found = {key: text for part in all_gather(self.task.warnings | found) for key, text in part.items()}
        new = {key: text for key, text in found.items() if key not in self.warnings}
        self.warnings |= new
        self.folder.append(
            warnings=[{"step": self.state.step, "key": key, "message": text} for key, text in new.items()]
        )
        for text in new.values():
            self.display.say(f"Warning: {text}", "yellow")

    def save(self) -> None:
        state, watch = self.state, self.watch
        if state.step == self._saved_step:
            return
        state.seconds, state.kl_coefficient = self.seconds, self.algorithm.kl_coefficient
        state.watch = {"lowest": watch.lowest, "highest": watch.highest, "streaks": watch.streaks}
        self.learner.save(self.folder.checkpoint(state.step), extra=asdict(state))
        self._saved_step = state.step
        self.folder.prune(self.config.checkpoint.keep)

    def stop_if_told(self, signal: int) -> None:
        if signal := max(all_gather(signal)):
            self.save()
            raise Stopped(signal, f"Stopped and saved after step {self.state.step}. Go on with --resume.")

    @contextmanager
    def keeping_finished_steps(self) -> Iterator[None]:
        """Saves if the block, which must not change the weights, fails."""

        def save(error: Exception) -> None:
            if self.state.step:
                self.save()
                error.add_note(f"The run is saved after step {self.state.step}. Fix the cause and go on with --resume.")

        with on_shared_error(save):  # saving takes all ranks
            yield

    def finish(self) -> None:
        self.learner.export(self.folder.path / "model", **self.config.export.model_dump(exclude_defaults=True))
        self.task.finish(self.learner)
        before, after = (self.evals.get(step) for step in (0, self.state.step))
        summary = {
            name: result and {key: value for key, value in result.items() if key not in ("step", "samples", "seconds")}
            for name, result in (("before", before), ("after", after))
        }
        warnings = list(self.warnings.values())
        self.folder.finish(
            summary
            | {"measure": self.task.measure, "steps": self.state.step, "seconds": self.seconds, "warnings": warnings}
        )
        if before and after and before["n"] and after["n"]:
            self.display.say(
                f"Held-out {self.task.measure} went from {before['reward']:.3f} to {after['reward']:.3f}.", "bold"
            )
        self.display.say(
            f"Done in {self.seconds:.0f} s. See {self.folder.path / 'report.html'}; the model is beside it."
        )

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._began

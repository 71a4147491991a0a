"""Showing a run as it goes: on the terminal, and in TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from sapwood.config import Config
from sapwood.errors import require


class Display:
    """Only the one that `speaks` shows or sends anything."""

    def __init__(self, config: Config, speaks: bool) -> None:
        self._config, self._speaks = config, speaks
        self._console = Console(soft_wrap=True, quiet=not speaks)
        self._has_bar = speaks and (self._console.is_terminal or self._console.is_jupyter)
        self._bar: Progress | None = None
        self._loggers: list[Callable[[dict[str, float], int], None]] = []
        self._tensorboard = config.log.tensorboard and require(
            "torch.utils.tensorboard", "tensorboard", "`log.tensorboard`"
        )
        self._wandb = config.log.wandb and require("wandb", "wandb", "`log.wandb`")

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style))

    @contextmanager
    def busy(self, text: str) -> Iterator[None]:
        if self._bar is not None and self._bar.live.is_started:  # a console has one live line at a time
            self._bar.update(self._bar.task_ids[0], description=text)
            yield
            self._bar.update(self._bar.task_ids[0], description="")
        else:
            with self._console.status(text) if self._has_bar else ExitStack():
                yield

    def connect(self, folder: Path, record: Mapping[str, Any], step: int, stack: ExitStack) -> None:
        """Opens the loggers, which go on from `step`."""
        if self._speaks and self._tensorboard:
            writer = self._tensorboard.SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else None)
            stack.callback(writer.close)

            def to_tensorboard(values: dict[str, float], step: int) -> None:
                for name, value in values.items():
                    writer.add_scalar(name, value, step)

            self._loggers.append(to_tensorboard)
        if self._speaks and self._wandb:
            project, settings = self._config.log.wandb, record["settings"]
            try:
                run = self._wandb.init(project=project, name=folder.name, dir=folder, config=settings)
            except self._wandb.Error as error:
                raise ValueError(f"`log.wandb`: {error}") from None
            stack.callback(run.finish)
            self._loggers.append(lambda values, step: run.log(values, step=step))

    def log(self, step: int, metrics: Mapping[str, Any], prefix: str = "") -> None:
        values = {prefix + name: x for name, x in metrics.items() if name != "step" and isinstance(x, int | float)}
        for logger in self._loggers:
            logger(values, step)

    @contextmanager
    def progress(self, done: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
        """Gives a function to call with each step's metrics. Where there is no terminal, it prints a line a step."""
        steps = self._config.steps
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        bar = self._bar = Progress(*columns, console=self._console)
        task = bar.add_task("", total=steps, completed=done)

        def advance(metrics: Mapping[str, Any]) -> None:
            shown = [name for name in ("reward", "loss", "entropy") if metrics.get(name) is not None]
            text = "  ".join([*(f"{name} {metrics[name]:z.3f}" for name in shown), f"{metrics['time/step']:.1f} s"])
            bar.update(task, completed=metrics["step"], description=text)
            if not self._has_bar:
                self.say(f"step {metrics['step']}/{steps}  {text}")
            self.log(metrics["step"], metrics)

        with bar if self._has_bar else ExitStack():
            yield advance

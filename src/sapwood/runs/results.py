"""Reading a run's folder."""

import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sapwood.textfiles import parse_json, read_text

FORMAT, VERSION = "sapwood-run", 1
#: Each is NAME.jsonl, and every line has its `step`.
LOGS = ("metrics", "evals", "samples", "warnings")


@dataclass(frozen=True)
class Run:
    """A run, finished or not. `policy` is the trained one, if this process trained it."""

    folder: Path
    policy: Any = field(default=None, repr=False)

    @property
    def record(self) -> dict[str, Any] | None:
        """The settings that it was started with, or None if the folder holds no run."""
        record = self._json("run.json")
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            return None
        if record.get("version") != VERSION:
            raise ValueError(
                f"{self.folder} holds a run of version {record.get('version')}; this sapwood reads {VERSION}."
            )
        return record

    @property
    def summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return self._json("summary.json")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self.log("metrics")

    def log(self, name: str) -> list[dict[str, Any]]:
        path = self.folder / f"{name}.jsonl"
        # What follows the last newline is a line that was being written when the run was killed.
        lines = read_text(path).split("\n")[:-1] if path.exists() else []
        return [parse_json(line, path, number) for number, line in enumerate(lines, 1) if line.strip()]

    def _json(self, name: str) -> Any:
        path = self.folder / name
        return parse_json(read_text(path), path) if path.is_file() else None

    def _repr_html_(self) -> str:
        from sapwood.runs.report import render

        page = html.escape(render([self]))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 640px; border: 0"></iframe>'


def format_interval(result: dict[str, Any] | None) -> str:
    if not result or result["reward"] is None:
        return "none"
    bounds = "" if result["low"] is None else f"95% interval {result['low']:.3f} to {result['high']:.3f}, "
    return f"{result['reward']:.3f} ({bounds}n = {result['n']})"

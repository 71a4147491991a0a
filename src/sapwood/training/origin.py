"""What run.json says beside the settings, so that a run can be opened from another folder and resumed alike."""

from os import PathLike
from typing import Any

from sapwood.config import Config


def origin_of(config: Config) -> dict[str, Any]:
    """`sources` has the model and the tokenizer as they were found. One that was a Python object is null."""
    sources: dict[str, str | None] = {}
    for key, given in {"model": config.model, "tokenizer": config.tokenizer}.items():
        if isinstance(given, str | PathLike):
            found = config.project.find(given)
            sources[key] = str(given if found is None else found.resolve())
        elif given is not None:
            sources[key] = None
    return {
        "project": str(config.project.folder.resolve()),
        "sources": sources,
        "eval_takes_first_rows": config.eval.takes_first_rows,
    }

"""Which layouts are right for a model."""

from typing import Any

LAYOUTS = ("tree", "packed", "rows")
_SHARING = {"llama", "qwen2", "qwen3", "mistral"}


def choose_layout(model: Any, asked: str) -> str:
    if asked not in (*LAYOUTS, "auto"):
        raise ValueError(f"Unknown layout {asked!r}. Choose from: auto, {', '.join(LAYOUTS)}.")
    config = model.config
    shares = config.model_type in _SHARING and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
    if asked == "auto":
        return "tree" if shares else "rows"
    if asked != "rows" and not shares:
        raise ValueError(f"The layout {asked!r} is not known to be right for {config.model_type}. Use 'rows'.")
    return asked

"""Which layout a model gets."""

import logging
from typing import Any

LAYOUTS = ("tree", "packed", "rows")


def check_layout(asked: str) -> None:
    if asked not in (*LAYOUTS, "auto"):
        raise ValueError(f"Unknown layout {asked!r}. Choose from: auto, {', '.join(LAYOUTS)}.")


def choose_layout(model: Any, asked: str, obstacle: str | None) -> tuple[str, str]:
    """The layout, and why. `obstacle` is what the load-time check found against packing its rows."""
    name = type(model).__name__
    if asked == "rows":
        return asked, "it was asked for"
    if obstacle is None:
        return "tree" if asked == "auto" else asked, "it gave the model's own results when it was loaded"
    if asked != "auto":
        raise ValueError(f"The layout {asked!r} would be wrong for {name}: {obstacle}. Use 'rows' or 'auto'.")
    logging.getLogger("sapwood").warning("sapwood runs %s with the slower layout 'rows', because %s.", name, obstacle)
    return "rows", obstacle

"""Rollout files: JSON Lines, with a header and then a row a line. docs/rollout-files.md gives the format."""

import base64
import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from sapwood.rollouts.batch import Rollouts
from sapwood.rollouts.columns import clean_row
from sapwood.textfiles import json_lines, write_lines

FORMAT, VERSION = "sapwood-rollouts", 1


def write(batch: Rollouts, path: str | PathLike[str]) -> None:
    write_lines(Path(path), _lines(batch))


def _lines(batch: Rollouts) -> Iterator[str]:
    yield json.dumps({"format": FORMAT, "version": VERSION, "rows": len(batch)})
    first_rows: dict[str, int] = {}
    for index, row in enumerate(batch):
        if row.get("media") is not None:
            tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in row["media"].items()}
            encoded = base64.b64encode(save(tensors)).decode()
            # A group shares its pixels, which are most of the file.
            row["media"] = encoded if first_rows.setdefault(encoded, index) == index else first_rows[encoded]
        cells = []
        for name, value in row.items():
            try:
                cells.append(f"{json.dumps(name)}: {json.dumps(value, default=_listed)}")
            except (TypeError, ValueError) as error:
                raise ValueError(f"Row {index}: `{name}` cannot be saved: {error}.") from None
        yield "{" + ", ".join(cells) + "}"


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def read(path: str | PathLike[str]) -> Rollouts:
    rows: list[dict[str, Any]] = []
    header: dict[str, Any] = {}
    for number, row in json_lines(Path(path)):
        try:
            if not rows and not header and isinstance(row, dict) and "format" in row and "prompt" not in row:
                header = _checked(row)
                continue
            if isinstance(row, dict) and isinstance(row.get("media"), str | int):
                row["media"] = _media(row["media"], rows)
            rows.append(clean_row(row, len(rows)))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if header.get("rows", len(rows)) != len(rows):
        raise ValueError(f"{path} has {len(rows)} rows, but its header says {header['rows']}. Was it cut short?")
    return Rollouts(rows)


def _checked(header: dict[str, Any]) -> dict[str, Any]:
    if (header["format"], header.get("version")) != (FORMAT, VERSION):
        raise ValueError(
            f"this is {header['format']!r:.40} version {header.get('version')!r:.20}, "
            f"and this sapwood reads {FORMAT!r} version {VERSION}."
        )
    return header


def _media(value: str | int, earlier: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    if isinstance(value, int):
        if not 0 <= value < len(earlier) or earlier[value].get("media") is None:
            raise ValueError(f"`media` points at row {value}, which is not an earlier row with media.")
        return earlier[value]["media"]
    try:
        return load(base64.b64decode(value, validate=True))
    except (ValueError, SafetensorError) as error:
        raise ValueError(f"`media` is not safetensors in base64: {error}.") from None

"""The batch that everything in sapwood takes and returns.

R is the number of rows. "Flat" arrays run over all response tokens, row after row, masked ones included.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, wraps
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from sapwood.rollouts.columns import as_array, clean_row, frozen, plain
from sapwood.rollouts.files import read_rows, write_rows
from sapwood.rollouts.trajectories import trajectory_rows
from sapwood.rollouts.verl import verl_rows


def _derived(compute: Callable[[Any], np.ndarray]) -> cached_property[np.ndarray]:
    """An array that is worked out once, and that no caller can then change."""
    return cached_property(wraps(compute)(lambda batch: frozen(compute(batch))))


class Rollouts:
    """An immutable, validated, unpadded batch of rows. Build one with `from_rows`."""

    def __init__(self, clean_rows: Iterable[dict[str, Any]] = ()) -> None:
        self._rows = tuple(clean_rows)

    @classmethod
    def from_rows(cls, rows: Iterable[Mapping[str, Any]]) -> Rollouts:
        """A batch from dicts that hold `prompt` and `response` token ids, and any other columns."""
        return cls(clean_row(row, index) for index, row in enumerate(rows))

    @classmethod
    def from_verl(cls, data: Any, *, temperature: float | None = None) -> Rollouts:
        """From verl's padded or jagged batch. The temperature is required unless the data carries it."""
        return cls.from_rows(verl_rows(data, temperature))

    @classmethod
    def from_trajectories(cls, data: Any, *, action_dim: int, decoding: str, temperature: float) -> Rollouts:
        """From SimpleVLA-RL's padded batch of episodes. Each call before an episode's end becomes a row."""
        return cls.from_rows(trajectory_rows(data, action_dim, decoding, temperature))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Rollouts:
        """Reads a rollout file."""
        return cls(read_rows(Path(path)))

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a rollout file."""
        write_rows(self._rows, Path(path))

    @classmethod
    def concat(cls, *batches: Rollouts | Iterable[Rollouts]) -> Rollouts:
        """The rows of several batches, given one by one or as a list."""
        parts = [part for item in batches for part in ([item] if isinstance(item, Rollouts) else item)]
        return cls(row for part in parts for row in part._rows)

    def to_rows(self) -> list[dict[str, Any]]:
        return list(self)

    def with_columns(self, **columns: Any) -> Rollouts:
        """A batch with these columns added or replaced. Each takes one value per row."""
        for name, values in columns.items():
            is_list = hasattr(values, "__len__") and not isinstance(values, str | Mapping)
            count = len(values) if is_list and getattr(values, "ndim", 1) != 0 else None
            if count != len(self):
                found = f"{count} values" if count is not None else f"a single {type(values).__name__}"
                raise ValueError(f"Column `{name}` has {found} for {len(self)} rows. Pass one value per row.")
        # A new response or mask changes what the other columns must hold.
        recheck = not {"response", "mask"}.isdisjoint(columns)
        rows = []
        for index, (row, *values) in enumerate(zip(self._rows, *columns.values(), strict=True)):
            given = dict(zip(columns, values, strict=True))
            if recheck:
                rows.append(clean_row(row | given, index))
            else:
                frame = {name: row.get(name) for name in ("prompt", "response", "mask")}
                checked = clean_row(frame | given, index)
                rows.append(row | {name: checked[name] for name in given})
        return Rollouts(rows)

    def select(self, *names: str) -> Rollouts:
        """A batch with only the prompt, response, mask and these columns."""
        kept = {"prompt", "response", "mask", *names}
        return Rollouts({name: value for name, value in row.items() if name in kept} for row in self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: str) -> list[Any]: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | torch.Tensor) -> Rollouts: ...
    def __getitem__(self, index: Any) -> Any:
        """A row by number, a column by name, or a batch by slice, row numbers or booleans."""
        if isinstance(index, str):
            if self._rows and index not in self.columns:
                raise KeyError(f"No column `{index}`. The batch has: {', '.join(self.columns)}.")
            return [plain(index, value) for value in self.column(index)]
        if isinstance(index, slice):
            return Rollouts(self._rows[index])
        picks = as_array(index)
        if not picks.ndim:
            return {name: plain(name, value) for name, value in self._rows[index].items()}
        return Rollouts(self._rows[i] for i in (np.arange(len(self))[picks] if picks.size else ()))

    def __repr__(self) -> str:
        return f"Rollouts({len(self)} rows, {int(self.mask.sum())} scored tokens, columns={list(self.columns)})"

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for row in self._rows for name in row))

    def column(self, name: str, default: Any = None) -> list[Any]:
        """A column as it is kept, without copies: read-only arrays, and `default` where a row has no value."""
        return [default if (value := row.get(name)) is None else value for row in self._rows]

    def has(self, name: str) -> np.ndarray:
        """[R] bool: whether each row has a value in this column."""
        return np.array([row.get(name) is not None for row in self._rows], dtype=bool)

    @_derived
    def lengths(self) -> np.ndarray:
        """[R] response lengths."""
        return np.array([len(row["response"]) for row in self._rows], dtype=np.int64)

    @_derived
    def mask(self) -> np.ndarray:
        """Flat bool: the scored tokens."""
        masks = [row["mask"] if "mask" in row else np.ones(len(row["response"]), bool) for row in self._rows]
        return np.concatenate([np.zeros(0, bool), *masks])

    @_derived
    def scored_rows(self) -> np.ndarray:
        """[N] the row of each scored token. Everything per scored token is in this order."""
        return np.repeat(np.arange(len(self)), self.lengths)[self.mask]

    @_derived
    def scored_positions(self) -> np.ndarray:
        """[N] each scored token's index in its response."""
        return np.flatnonzero(self.mask) - (np.cumsum(self.lengths) - self.lengths)[self.scored_rows]

    @_derived
    def scored_counts(self) -> np.ndarray:
        """[R] scored tokens in each row."""
        return np.bincount(self.scored_rows, minlength=len(self))

    def flat(self, name: str, default: float = np.nan) -> np.ndarray:
        """A numeric column as a flat float64 array. A row's single number is repeated over its tokens."""
        flat = np.empty(int(self.lengths.sum()))
        for index, (value, part) in enumerate(zip(self.column(name, default), self.split(flat), strict=True)):
            try:
                array = value if isinstance(value, np.ndarray) else as_array(value)
                if array.ndim and array.shape != part.shape:
                    raise ValueError(f"has shape {list(array.shape)}, but the response has {len(part)} tokens")
                part[:] = array
            except ValueError as error:
                raise ValueError(f"Row {index}: `{name}` {error}.") from None
        return flat

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        """Views of a flat array, one per row."""
        return np.split(flat, np.cumsum(self.lengths)[:-1]) if self._rows else []

    def spread(self, scored: np.ndarray) -> list[np.ndarray]:
        """One value per scored token as one array per row, as long as the response and 0 where masked."""
        flat = np.zeros(len(self.mask), scored.dtype)
        flat[self.mask] = scored
        return self.split(flat)

    @_derived
    def groups(self) -> np.ndarray:
        """[R] groups, numbered from 0 as they appear. A row with no `group` goes by its episode."""
        return _numbered(
            row["group"] if row.get("group") is not None else (self._episode(index),)
            for index, row in enumerate(self._rows)
        )

    @_derived
    def episodes(self) -> np.ndarray:
        """[R] episodes, numbered from 0 as they appear. A row with no `episode` is one of its own."""
        return _numbered((row.get("group"), self._episode(index)) for index, row in enumerate(self._rows))

    def _episode(self, index: int) -> Hashable:
        episode = self._rows[index].get("episode")
        return (index,) if episode is None else episode

    @_derived
    def fingerprints(self) -> np.ndarray:
        """[R] uint64 hashes of each row's tokens: a way to order rows that ignores where they came from."""
        digests = (
            hashlib.blake2b(row["prompt"].tobytes() + b"|" + row["response"].tobytes(), digest_size=8).digest()
            for row in self._rows
        )
        return np.frombuffer(b"".join(digests), dtype="<u8")


def _numbered(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)

"""Rows of data from files, the hub or Python, with every value as it was written."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from sapwood.config import Config
from sapwood.config.project import is_reference
from sapwood.errors import nearest, require, suggest, user_code
from sapwood.textfiles import check_size, json_lines, parse_json, read_text

MAX_CELL_CHARACTERS = 2**24
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]{3,7}|.+\.(jsonl|ndjson|json|csv|tsv|parquet)", re.IGNORECASE)


@dataclass(frozen=True)
class Example:
    values: dict[str, Any]
    where: str  # the file and line, for messages
    folder: Path  # which its images' paths are relative to


def read_splits(config: Config, prompt: Callable[[Example], Any]) -> tuple[list[Example], list[Example]]:
    """Training and held-out examples. Those with the same `prompt` and images are never split between the two."""
    data = config.data
    if data.train is None:
        raise ValueError('`data.train` is missing. Name a file under [data]: train = "train.jsonl".')
    train = read_examples(config, data.train, "data.train", data.split)
    if data.eval is not None:
        return train, read_examples(config, data.eval, "data.eval", data.eval_split)
    # By content, so that the held-out examples depend neither on the seed nor on the order of the file.
    keys = [prompt_key(config, example, prompt(example)) for example in train]
    distinct = sorted(set(keys))
    count = max(round(config.eval.share * len(distinct)), config.eval.share > 0)
    held = set(distinct[: min(count, config.eval.limit, len(distinct) - 1)])
    return (
        [example for example, key in zip(train, keys, strict=True) if key not in held],
        [example for example, key in zip(train, keys, strict=True) if key in held],
    )


def prompt_key(config: Config, example: Example, prompt: Any) -> str:
    return digest([prompt, column_images(config, example)])


def column_images(config: Config, example: Example) -> list[Any]:
    names = ("images", "image") if config.data.images is None else (config.data.images,)
    value: Any = next((example.values[name] for name in names if example.values.get(name)), [])
    return value if isinstance(value, list) else [value]


def read_examples(config: Config, source: Any, key: str, split: str) -> list[Example]:
    project, name, folder = config.project, f"`{key}`", config.project.folder
    if isinstance(source, list | tuple) and source and all(map(_names_a_file, source)):
        return [example for file in source for example in read_examples(config, file, key, split)]
    if is_reference(source) or (callable(source) and not isinstance(source, Iterable)):
        function = project.load(source, key)
        with user_code(f"The function named by `{key}`"):
            rows = _python_rows(function(), name)
    elif not isinstance(source, str | PathLike):
        rows = _python_rows(source, name)
    else:
        is_file = nearest(Path(source).suffix, [*_READERS, ".xlsx", ".txt"]) is not None
        found = project.path(source, key) if is_file else project.local_or_hub(source, key)
        name = str(found)
        if isinstance(found, Path) and found.is_file():
            if found.suffix.lower() not in _READERS:
                raise ValueError(f"`{key}`: cannot read {found}. Save it as one of {', '.join(_READERS)}.")
            rows, folder = list(_READERS[found.suffix.lower()](found)), found.parent
        else:
            rows = _hub_rows(name, config.data.subset, split, key)
    if not rows:
        raise ValueError(f"{name} holds no rows.")
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise ValueError(f'{name}, {where}: expected an object such as {{"prompt": "..."}}, not {row!r:.60}.')
    return [Example(dict(row), f"{name}, {where}", folder) for where, row in rows]


def _names_a_file(item: Any) -> bool:
    return isinstance(item, PathLike) or (isinstance(item, str) and _FILE_NAME.fullmatch(item) is not None)


def columns_of(examples: Iterable[Example]) -> list[str]:
    return list(dict.fromkeys(name for example in examples for name in example.values))


def require_column(example: Example, name: str, why: str = "") -> Any:
    value = example.values.get(name)
    if name not in example.values:
        found = ", ".join(f"`{column!s:.40}`" for column in list(example.values)[:20])
        hint = f" {suggest(name, map(str, example.values))}" if nearest(name, map(str, example.values)) else ""
        raise ValueError(f"{example.where}: the column `{name}` is missing; it has {found}.{hint}{why}")
    if value is None or (isinstance(value, str | list) and not value):
        raise ValueError(f"{example.where}: `{name}` is empty.")
    return value


def digest(value: Any) -> str:
    def opaque(item: Any) -> str:
        data = item.tobytes() if hasattr(item, "tobytes") else item if isinstance(item, bytes) else None
        return type(item).__name__ if data is None else hashlib.blake2b(data).hexdigest()

    hashed = hashlib.blake2b(digest_size=8)
    for part in value if isinstance(value, list) else [value]:
        hashed.update(json.dumps(part, default=opaque, skipkeys=True).encode())
    return hashed.hexdigest()


Rows = Iterable[tuple[str, Any]]


def _numbered(rows: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _python_rows(source: Any, name: str) -> list[tuple[str, Any]]:
    if hasattr(source, "iterrows"):  # a pandas DataFrame
        source = source.to_dict("records")
    if isinstance(source, Mapping | str) or not isinstance(source, Iterable):
        raise ValueError(f"{name} must be a file, a hub data set or a list of rows, not a {type(source).__name__}.")
    return _numbered({"prompt": row} if isinstance(row, str | list) else row for row in source)


def _jsonl_rows(path: Path) -> Rows:
    return ((f"line {number}", row) for number, row in json_lines(path))


def _json_rows(path: Path) -> Rows:
    text = read_text(path)
    # Hugging Face's tools write JSON Lines under this suffix too.
    return _numbered(parse_json(text, path)) if text.lstrip().startswith("[") else _jsonl_rows(path)


def _csv_rows(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    first_line = text.lstrip()[:10_000].partition("\n")[0].partition("\r")[0]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=first_line.count)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    spaced = f"{delimiter} " in first_line  # then the spaces are layout, and no part of the values
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header, line = None, 1
    try:
        for cells in reader:
            if not "".join(cells).strip():
                pass
            elif header is None:
                header = [cell.strip() for cell in cells]
                if twice := next((name for name in header if name and header.count(name) > 1), None):
                    raise csv.Error(f"the column `{twice}` is there twice")
            elif len(cells) < len(header) or any(cells[len(header) :]):
                raise csv.Error(
                    f"{len(cells)} cells, but the header ({delimiter.join(header):.80}) has {len(header)}. "
                    f"The first line must name the columns, and a cell that holds {delimiter!r} must be in quotes"
                )
            elif [cell.strip() for cell in cells] == header:
                raise csv.Error("the header is there a second time")
            else:
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}.") from None


def _parquet_rows(path: Path) -> Rows:
    parquet = require("pyarrow.parquet", "data", "Reading Parquet")
    try:
        file = parquet.ParquetFile(path)
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None
    check_size(path, sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)))
    return _numbered(file.read().to_pylist())


def _hub_rows(name: str, subset: str | None, split: str, key: str) -> list[tuple[str, Any]]:
    datasets = require("datasets", "data", f"`{key}`: there is no file `{name}`, and reading it as a hub data set")
    try:
        builder = datasets.load_dataset_builder(name, subset)
        check_size(name, getattr((builder.info.splits or {}).get(split), "num_bytes", 0) or 0)  # before any download
        # The library guesses the types in text files, and would make 7 of 007.
        files = list((builder.config.data_files or {}).get(split, ()))
        readers = [_READERS.get(Path(file).suffix.lower()) for file in files]
        if builder.name in ("csv", "json") and files and all(readers) and not getattr(builder.config, "field", None):
            paths = map(Path, datasets.DownloadManager().download(files))
            return _numbered(row for read, path in zip(readers, paths, strict=True) if read for _, row in read(path))
        if builder.name == "csv":
            raise ValueError(f"it has no split `{split}` of plain CSV files, whose values could be kept as written.")
        builder.download_and_prepare()
        table = builder.as_dataset(split).with_format("arrow")[:]
    except Exception as error:  # the library's and the network's errors share no narrower class
        raise ValueError(f"`{key}`: `{name}` is neither a file nor a data set that can be read: {error}") from None
    check_size(name, table.nbytes)
    return _numbered(table.to_pylist())


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _jsonl_rows,
    ".ndjson": _jsonl_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}

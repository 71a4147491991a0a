"""Rows from JSON, CSV and Parquet files, with every value as it was written."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sapwood.errors import require
from sapwood.textfiles import check_size, json_lines, parse_json, read_text

MAX_CELL_CHARACTERS = 2**24

#: Each row, after the words that say where it stands, such as "line 3".
Rows = Iterable[tuple[str, Any]]


def numbered(rows: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _jsonl_rows(path: Path) -> Rows:
    return ((f"line {number}", row) for number, row in json_lines(path))


def _json_rows(path: Path) -> Rows:
    text = read_text(path)
    # Hugging Face's tools write JSON Lines under this suffix too.
    return numbered(parse_json(text, path)) if text.lstrip().startswith("[") else _jsonl_rows(path)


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
    return numbered(file.read().to_pylist())


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _jsonl_rows,
    ".ndjson": _jsonl_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}

"""Reading and writing text files, with errors that name the file and the line."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

#: Data files are held in memory.
MAX_DATA_BYTES = 2 * 2**30


def check_size(name: object, size: int, limit: int = MAX_DATA_BYTES) -> None:
    if size > limit:
        raise ValueError(f"{name} holds {size / 2**20:,.1f} MiB, and the limit is {limit // 2**20:,} MiB.")


def read_text(path: Path, limit: int = MAX_DATA_BYTES) -> str:
    check_size(path, path.stat().st_size, limit)
    data = path.read_bytes()
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the encoding is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise ValueError(f"{path}, line {first_line}: JSON nested too deeply, or with too long a number.") from None


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line that is not blank."""
    # Not `splitlines`, which also cuts at characters that JSON allows inside strings.
    for number, line in enumerate(read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            yield number, parse_json(line, path, number)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Replaces the file whole or not at all."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

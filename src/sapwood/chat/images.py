"""The images of an example."""

import io
from collections.abc import Mapping
from os import PathLike
from typing import Any

from sapwood.chat.messages import Messages, parts_of
from sapwood.data.examples import Example
from sapwood.errors import require


def with_image_parts(messages: Messages, from_column: list[Any], where: str) -> tuple[Messages, list[Any]]:
    """Messages as processors take them, with a part for each image, and the images in order."""
    messages = [message | {"content": parts_of(message.get("content"))} for message in messages]
    slots = [part for message in messages for part in message["content"] if part.get("type") == "image"]
    inline = [_inline_image(part) for part in slots]
    if not slots:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = [{"type": "image"} for _ in from_column] + first["content"]
        return messages, from_column
    if inline.count(None) != len(from_column):
        raise ValueError(
            f"{where}: the prompt has {inline.count(None)} empty image parts for {len(from_column)} images."
        )
    rest = iter(from_column)
    return messages, [next(rest) if source is None else source for source in inline]


def _inline_image(part: dict[str, Any]) -> Any:
    """The image that a part holds itself, or None if it only marks the place of one from the column."""
    return part.get("image") or part.get("path") or part.get("url") or None


def locate_image(source: Any, example: Example) -> Any:
    """A path, bytes in a buffer, or the PIL image that it already was."""
    if isinstance(source, Mapping):  # as Parquet files and hub data sets keep them
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if hasattr(source, "convert"):
        return source
    if not isinstance(source, str | PathLike) or not (example.folder / source).is_file():
        raise ValueError(f"{example.where}: the image {source!r:.200} is not a file in {example.folder.resolve()}.")
    return example.folder / source


def open_image(source: Any, example: Example) -> Any:
    """An upright RGB image."""
    pillow = require("PIL.Image", "vision", "Reading images")
    image = locate_image(source, example)
    try:
        image = image if hasattr(image, "convert") else pillow.open(image)
        return require("PIL.ImageOps", "vision", "Reading images").exif_transpose(image).convert("RGB")
    except (OSError, pillow.DecompressionBombError) as error:
        raise ValueError(f"{example.where}: cannot read an image: {error}") from None

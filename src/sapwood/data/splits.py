"""Which examples are trained on, and which are held out."""

from collections.abc import Callable, Sequence
from typing import Any

from sapwood.config.project import Project
from sapwood.config.schema import Data, Eval
from sapwood.data.examples import Example, column_images, digest
from sapwood.data.held_out import HeldOut, in_set, read_held_out
from sapwood.data.sources import read_examples


def read_splits(
    data: Data, evaluation: Eval, prompt_of: Callable[[Example], Any], project: Project | None = None
) -> tuple[list[Example], list[HeldOut]]:
    """Training and held-out examples. Those with the same prompt and images are never split between the two."""
    if evaluation.is_alone and data.eval is not None:
        return [], read_held_out(data, evaluation, project)
    if data.train is None:
        raise ValueError('`data.train` is missing. Name a file under [data]: train = "train.jsonl".')
    train = read_examples(data.train, "data.train", split=data.split, subset=data.subset, project=project)
    if data.eval is not None:
        return train, read_held_out(data, evaluation, project)
    keys = [prompt_key(prompt_of(example), example, data.images) for example in train]
    return _hold_out(train, keys, evaluation.share, evaluation.limit)


def prompt_key(prompt: Any, example: Example, image_column: str | None) -> str:
    """Equal for examples that show the model the same thing."""
    return digest([prompt, column_images(example, image_column)])


def _hold_out(
    examples: Sequence[Example], keys: Sequence[str], share: float, limit: int
) -> tuple[list[Example], list[HeldOut]]:
    # By content, so that the held-out examples depend neither on the seed nor on the order of the file.
    distinct = sorted(set(keys))
    count = max(round(share * len(distinct)), 1) if share > 0 else 0
    held_keys = set(distinct[: min(count, limit, len(distinct) - 1)])
    train = [example for example, key in zip(examples, keys, strict=True) if key not in held_keys]
    held_out = [example for example, key in zip(examples, keys, strict=True) if key in held_keys]
    return train, in_set(held_out)

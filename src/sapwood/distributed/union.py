"""All ranks' rows as one batch.

Tokens are tiny beside activations. With the whole batch in hand, every rank derives the same weights, statistics
and errors from the code that one process runs. Media are large, and go only to the ranks that compute them.
"""

import pickle
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sapwood.distributed.ranks import all_gather, rank, together, world_size
from sapwood.rollouts import Rollouts
from sapwood.rollouts.digests import media_digest

MEDIA_NAME = "_media_name"  # the column that stands in for `media`: equal where they are equal
Media = Mapping[str, Tensor]


def gather_rows(batch: Rollouts) -> tuple[Rollouts, slice]:
    """All ranks' rows in rank order, without their media, and the place of this rank's among them."""
    union = Union(batch)
    return union.batch, union.own


class Union:
    """`batch` holds all ranks' rows, and `own` is the place of this rank's. With `media`, those can be fetched."""

    def __init__(self, batch: Rollouts, media: bool = False) -> None:
        self._media: dict[str, Media] = {}
        parts = [batch] if world_size() == 1 else self._gather(batch, media)
        self._starts = np.cumsum([0, *map(len, parts)])
        self._held = [set(part.column(MEDIA_NAME)) - {None} for part in parts]
        self.batch = batch if world_size() == 1 else Rollouts.concat(parts)
        self.own = slice(*self._starts[rank() : rank() + 2].tolist())

    def _gather(self, batch: Rollouts, media: bool) -> list[Rollouts]:
        with together():
            light = batch.select(*(name for name in batch.columns if name != "media"))
            if media and batch.has("media").any():
                light = light.with_columns(**{MEDIA_NAME: self._name(batch.column("media"))})
            try:
                packed = pickle.dumps(light, protocol=5)  # which keeps arrays read-only
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise ValueError(f"A column of your own cannot be sent to the other ranks: {error}") from None
        return [pickle.loads(part) for part in all_gather(packed)]

    def _name(self, column: Sequence[Media | None]) -> list[str | None]:
        names = [media_digest(media) if media else None for media in column]
        self._media |= {name: media for name, media in zip(names, column, strict=True) if name and media}
        return names

    def with_media(self, batch: Rollouts, wanted: Sequence[np.ndarray], device: torch.device) -> Rollouts:
        """`batch`, which is some of the union's rows, with the media of the rows that this rank wants.

        Every rank passes all ranks' row numbers. Equal media travel once, and not at all to a rank that has them.
        """
        if not any(self._held):
            return batch
        names = batch.column(MEDIA_NAME)
        holders = {name: source for source, held in enumerate(self._held) for name in held}
        parcels = [
            {name: self._media[name] for name in {names[row] for row in rows} - held if holders.get(name) == rank()}
            for rows, held in zip(wanted, self._held, strict=True)
        ]
        at_hand, own = self._media | _exchange(parcels, device), set(wanted[rank()].tolist())
        return batch.with_columns(media=[at_hand.get(name) if row in own else None for row, name in enumerate(names)])

    @contextmanager
    def naming_own_rows(self) -> Iterator[None]:
        """An error about a row of the union names it as the rank that brought it does."""

        def own_name(match: re.Match[str]) -> str:
            if (row := int(match[2])) >= len(self.batch):
                return match[0]
            owner = int(np.searchsorted(self._starts, row, side="right")) - 1
            return f"{match[1]} {row - self._starts[owner]} (of rank {owner})"

        try:
            yield
        except ValueError as error:
            if world_size() > 1 and len(error.args) == 1:
                error.args = (re.sub(r"\b([Rr]ow) (\d+)\b(?! \(of rank)", own_name, str(error)),)
            raise


def _exchange(parcels: list[dict[str, Media]], device: torch.device) -> dict[str, Media]:
    """Sends each rank its parcel, and returns what all sent to this one."""
    from safetensors.torch import load, save

    packed = [
        save({f"{name}/{key}": x.cpu().contiguous().clone() for name in parcel for key, x in parcel[name].items()})
        for parcel in parcels
    ]
    sent = [len(part) for part in packed]
    expected = [sizes[rank()] for sizes in all_gather(sent)]
    inbox = torch.empty(sum(expected), dtype=torch.uint8, device=device)
    outbox = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8).to(device)
    dist.all_to_all_single(inbox, outbox, expected, sent)
    received: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for part in inbox.cpu().split(expected):
        for label, x in load(part.numpy().tobytes()).items():
            name, key = label.split("/", 1)
            received[name][key] = x
    return dict(received)

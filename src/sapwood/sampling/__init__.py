"""Sampling responses from a policy."""

from typing import TYPE_CHECKING

from sapwood.exports import on_first_use

if TYPE_CHECKING:
    from sapwood.sampling.builtin import sample as sample
    from sapwood.sampling.protocol import Sampler as Sampler

_HOMES = {"Sampler": "sapwood.sampling.protocol:Sampler", "sample": "sapwood.sampling.builtin:sample"}
__all__ = sorted(_HOMES)
__getattr__ = on_first_use(__name__, _HOMES)

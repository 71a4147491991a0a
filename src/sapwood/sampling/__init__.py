"""Sampling responses from a policy."""

from typing import TYPE_CHECKING

from sapwood.exports import on_first_use

if TYPE_CHECKING:
    from sapwood.sampling.background import BuiltinSampler as BuiltinSampler
    from sapwood.sampling.builtin import sample as sample
    from sapwood.sampling.protocol import ConcurrentSampler as ConcurrentSampler
    from sapwood.sampling.protocol import Sampler as Sampler
    from sapwood.sampling.vllm.sampler import VLLM as VLLM

_HOMES = {
    "BuiltinSampler": "sapwood.sampling.background:BuiltinSampler",
    "ConcurrentSampler": "sapwood.sampling.protocol:ConcurrentSampler",
    "Sampler": "sapwood.sampling.protocol:Sampler",
    "VLLM": "sapwood.sampling.vllm.sampler:VLLM",
    "sample": "sapwood.sampling.builtin:sample",
}
__all__ = sorted(_HOMES)
__getattr__ = on_first_use(__name__, _HOMES)

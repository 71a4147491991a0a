"""Ids and random draws that do not depend on which rank or pass holds a row."""

import secrets

import numpy as np


def fresh_ids(count: int) -> range:
    """Group ids that no other rank or call will make. They come from the system, so equal seeds cannot collide."""
    first = secrets.randbits(62)
    return range(first, first + count)


def uniform(*keys: int | np.ndarray) -> np.ndarray:
    """Numbers in [0, 1) that are a pure function of the integer keys, which broadcast (SplitMix64's mixer)."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        bits = np.asarray(key % 2**64 if isinstance(key, int) else key).astype(np.uint64)
        state = state + bits + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return (state >> np.uint64(11)) / 2.0**53

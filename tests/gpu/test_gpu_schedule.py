"""The schedules against the dense mask that they stand for."""

import tracemalloc

import numpy as np
import pytest

from sapwood.kernels.gpu import schedule
from tests.gpu.support import random_mask, tree_mask, visible


def visited(plan, shape):
    """For each (own block, other block): 1 if it is visited with the mask, 2 if without, 0 if not at all."""
    kinds = np.zeros(shape, int)
    for block, begin, middle, end, _ in plan.work:
        for place in range(begin, end):
            assert not kinds[block, plan.visits[place]]
            kinds[block, plan.visits[place]] = 1 + (place < middle)
    assert set(plan.work[:, 0]) == set(range(shape[0]))
    return kinds


def expected(mask, window, queries, keys):
    dense = visible(mask, window)
    dense = np.pad(dense, ((0, -len(dense) % queries), (0, -dense.shape[1] % keys)))
    tiles = dense.reshape(-1, queries, dense.shape[1] // keys, keys)
    return tiles.any((1, 3)).astype(int) + tiles.all((1, 3))


@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (128, 64), (32, 128)])
@pytest.mark.parametrize("window", [None, 1, 150, 2**40])
def test_tiles_are_skipped_and_unmasked_exactly_where_they_may_be(queries, keys, window):
    for seed in range(25):
        mask = random_mask(seed, [3, 40, 400][seed % 3])
        want = expected(mask, window, queries, keys)
        got = visited(schedule.by_queries(mask, window, queries, keys), want.shape)
        assert (got == visited(schedule.by_keys(mask, window, queries, keys, 2, 3), want.T.shape).T).all()
        # A window may leave an empty tile in, which its mask then hides.
        assert ((got == want) | ((got == 1) & (want == 0) & (window in (1, 150)))).all()


def test_a_window_skips_most_of_long_rows():
    mask = tree_mask([(1500, None)] * 3)
    want = expected(mask, 64, 32, 32)
    assert len(schedule.by_queries(mask, 64, 32, 32).visits) <= 1.25 * np.count_nonzero(want)


def test_the_keys_of_a_prompt_that_everything_sees_are_shared_out():
    mask = tree_mask([(256, None)] + [(128, 0)] * 200)
    work, _, shared = schedule.by_keys(mask, None, 64, 128, heads=2, unshared=32)
    lengths = work[:, 3] - work[:, 1]
    assert lengths.max() <= 32 < 400 <= lengths[work[:, 0] == 0].sum()
    assert lengths[0] > 8 * lengths[-1]
    assert shared[:, 0].tolist() == [0, 1]
    for block, first, last in shared:
        assert sorted(work[work[:, 0] == block, 4]) == list(range(first, last))
    assert (work[work[:, 0] > 1, 4] == -1).all()


def test_a_million_tokens_need_no_table_of_blocks_by_blocks():
    mask = tree_mask([(1024, None)] * 1024)
    tracemalloc.start()
    plan = schedule.by_queries(mask, None, 32, 32)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(plan.visits) == 1024 * 32 * 33 // 2
    assert peak < (2**20 // 32) ** 2 / 8

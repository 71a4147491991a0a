"""The planner, against the rows that it was given."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sapwood as sw
from sapwood.plan import plan_passes
from tests.support.models import forests, tree_nodes


def walk(passes, held=()):
    """Each scoring pass, with the ids of the tokens held before it."""
    for work in passes:
        if work.children:
            yield from walk(work.children, (*held, *work.ids))
        else:
            yield work, held


def plan(rows, *settings, **more):
    batch = sw.Rollouts.from_rows(rows)
    return batch, plan_passes(batch, np.flatnonzero(batch.scored_counts), *settings, **more)


@settings(max_examples=300)
@given(forests, st.sampled_from(["tree", "packed"]), st.sampled_from([1, 7, 20, 60, 4096]), st.booleans())
def test_every_scored_token_sees_exactly_what_precedes_it(rows, layout, max_tokens, hold):
    batch, passes = plan(rows, layout, max_tokens, hold=hold)
    scored = []
    for work, held in walk(passes):
        ids, mask = np.array([*held, *work.ids]), work.mask
        longest = max(len(rows[row]["prompt"] + rows[row]["response"]) for row in work.rows)
        assert len(ids) <= max(max_tokens, longest)
        assert mask.first_query == len(held) and (hold or not held)
        for place, source in zip(work.scored, work.sources, strict=True):
            row, visible = rows[batch.scored_rows[place]], (mask.start <= source) & (source < mask.end)
            assert ids[visible].tolist() == row["prompt"] + row["response"][: batch.scored_positions[place]]
            assert mask.depth[visible].tolist() == list(range(visible.sum()))
        for token, depth, owner in zip(work.ids, work.depth, work.owner, strict=True):
            assert (rows[owner]["prompt"] + rows[owner]["response"])[depth] == token
        scored += work.scored.tolist()
    assert sorted(scored) == list(range(len(batch.scored_rows)))


@given(forests, st.sampled_from([1, 5, 15]))
def test_holding_prefixes_computes_no_token_twice(rows, max_tokens):
    assert sum(work.size for work in plan(rows, "tree", max_tokens, hold=True)[1]) <= tree_nodes(rows)


def test_passes_are_cut_between_groups():
    rows = [{"prompt": [group] * 10, "response": [member] * 6} for member in range(4) for group in range(6)]
    _, passes = plan(rows, "tree", 70)
    assert [work.size for work in passes] == [60, 60, 60]


def test_rows_of_different_kinds_share_nothing():
    rows = [{"prompt": [1, 2, 3], "response": [4]}] * 4
    _, (work,) = plan(rows, "tree", 100, kinds=np.array([7, 8, 7, 8]))
    assert work.size == 6
    assert dict(zip(work.rows, work.sources, strict=True)) == {0: 2, 2: 2, 1: 5, 3: 5}


@pytest.mark.parametrize("hold", [False, True])
def test_a_comb_of_thousands_of_branches_is_planned(hold):
    rows = [{"prompt": [1] * length, "response": [2, 2]} for length in range(1, 1500)]
    _, passes = plan(rows, "tree", 8, hold=hold)
    assert sum(len(work.scored) for work, _ in walk(passes)) == 2 * len(rows)

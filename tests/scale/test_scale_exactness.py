"""Several ranks against one process, to a relative 1e-4 in fp32."""

from functools import partial

import pytest
from scale_support import Program, assert_as_one_process
from support import random_rows, tiny_model

import sapwood as sw

L = sw.losses
MIXED = L.PPO(clip_high=0.28) + 0.1 * L.KL("k3") - 0.01 * L.Entropy(aggregate="episode-mean-token-mean")
tied = partial(tiny_model, tie_word_embeddings=True)


@pytest.mark.parametrize(("size", "team"), [(2, 1), (3, 1), (4, 1), (2, 2), (3, 3), (4, 2), (4, 4)])
def test_several_steps_match_one_process(size, team):
    program = Program(
        random_rows(size + team, 14),
        MIXED + 0.5 * L.Value(),
        model=tied,
        policy={"value_head": True},
        learner={"max_tokens": 16},
        parallel={"sequence_parallel": team},
        updates=2,
    )
    assert_as_one_process(size, program)


@pytest.mark.parametrize(
    "parallel", [{"mesh": (2, 2)}, {"mesh": (4, 1)}, {"mesh": (2, 2), "sequence_parallel": 2, "offload": True}]
)
def test_hybrid_sharding_and_offload(parallel):
    assert_as_one_process(
        4, Program(random_rows(5, 14), MIXED, learner={"max_tokens": 12}, parallel=parallel, updates=1)
    )

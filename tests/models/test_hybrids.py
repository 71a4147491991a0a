"""The tree through recurrent and convolution layers, against the plain reference to a relative 1e-4 in fp32."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sapwood as sw
from tests.support.hybrids import HYBRIDS, tiny_hybrid
from tests.support.models import assert_matches_reference, forests, random_rows

LOSS = sw.losses.PPO(dual_clip=3.0) - 0.1 * sw.losses.Entropy()
# It forks after every token, so that branches of one token start rows, end them and lie between forks.
COMB = [{"prompt": [5], "response": [*range(6, stop), 20, 21], "advantages": 1.0} for stop in range(6, 12)]
COMB = [row | {"old_log_probs": [-4.0] * len(row["response"])} for row in COMB]


@cache
def policy_of(family):
    return sw.load_policy(tiny_hybrid(family), precision="fp32")


@pytest.mark.parametrize("family", HYBRIDS)
def test_hybrids_share(family):
    policy = policy_of(family)
    assert policy.layout == "tree", policy.layout_reason
    assert policy.traits.recurrent and policy.traits.holds and policy.traits.fused
    for rows, sizes in ((random_rows(3, 9, 24), (4096, 20)), (COMB, (4096, 1))):
        for max_tokens in sizes:
            assert_matches_reference(sw.Learner(policy, max_tokens=max_tokens), sw.Rollouts.from_rows(rows), LOSS)


@settings(max_examples=30)
@given(st.sampled_from(list(HYBRIDS)), forests, st.sampled_from([1, 3, 7, 16, 50, 4096]))
def test_random_forests(family, rows, max_tokens):
    assert_matches_reference(sw.Learner(policy_of(family), max_tokens=max_tokens), sw.Rollouts.from_rows(rows), LOSS)

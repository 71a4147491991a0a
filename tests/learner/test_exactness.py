"""The learner against the plain reference, to a relative 1e-4 in fp32."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sapwood as sw
from sapwood.kernels.cpu import products
from tests.support.models import (
    assert_bf16_is_as_close_as_autocast,
    assert_matches_reference,
    forests,
    tiny_learner,
    tiny_model,
    tree_nodes,
)

LAYOUTS = ["tree", "packed", "rows"]
AGGREGATES = [
    {"aggregate": "token-mean"},
    {"aggregate": "token-sum"},
    {"aggregate": "seq-mean-token-sum"},
    {"aggregate": "seq-mean-token-mean"},
    {"aggregate": "seq-mean-token-sum-norm", "norm_length": 7},
    {"aggregate": "episode-mean-token-mean"},
]
budgets = st.sampled_from([1, 5, 16, 40, 4096])


@pytest.fixture(scope="module", params=LAYOUTS)
def policy(request):
    return sw.load_policy(tiny_model(tie_word_embeddings=True), precision="fp32", layout=request.param)


@settings(max_examples=80)
@given(forests, budgets, st.sampled_from(AGGREGATES), st.booleans(), st.booleans())
def test_loss_metrics_and_gradient(policy, rows, max_tokens, aggregate, entropy, checkpointing):
    loss = sw.losses.PPO(clip_high=0.28, dual_clip=3.0, **aggregate)
    loss = loss - 0.1 * sw.losses.Entropy(**aggregate) if entropy else loss
    policy.activation_checkpointing = checkpointing
    assert_matches_reference(sw.Learner(policy, max_tokens=max_tokens), sw.Rollouts.from_rows(rows), loss)


@given(forests, budgets)
def test_scores(policy, rows, max_tokens):
    batch = sw.Rollouts.from_rows(rows)
    got = sw.Learner(policy, max_tokens=max_tokens).score(batch, entropy=True)
    with torch.no_grad():
        want = sw.reference.score(policy.model, batch)
    assert len(got.log_probs) == len(got.entropy) == len(rows)
    for number, row in enumerate(rows):
        for name in ("log_probs", "entropy"):
            expected = (want[number][name] * torch.tensor(row["mask"])).float()
            torch.testing.assert_close(getattr(got, name)[number], expected, rtol=1e-4, atol=1e-5)


@given(forests)
def test_a_tree_that_fits_computes_each_node_at_most_once(rows):
    metrics = tiny_learner(max_tokens=4096).forward_backward(sw.Rollouts.from_rows(rows), sw.losses.SFT())
    assert metrics["tokens/computed"] <= tree_nodes(rows)
    assert metrics["tokens/scored"] == sum(sum(row["mask"]) for row in rows)


@pytest.mark.parametrize(("max_tokens", "again"), [(20, 100 + 3 * 20 + 12 * 4), (130, 100), (170, 0)])
def test_a_prefix_shared_by_several_passes_is_computed_once_if_it_fits(max_tokens, again):
    system = torch.randint(37, (100,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [
        {"prompt": system + [group] * 20, "response": [member] * 25, "advantages": member - 1.5}
        for group in range(3)
        for member in range(4)
    ]
    learner = tiny_learner(max_tokens=max_tokens, value_head=True)
    metrics = assert_matches_reference(learner, sw.Rollouts.from_rows(rows), sw.losses.SFT())
    assert metrics["tokens/computed"] == 100 + 3 * 20 + 12 * 24 + again


@pytest.mark.parametrize("max_tokens", [30, 4096])
@pytest.mark.parametrize("products_count_as_large", [False, True])
def test_bf16_is_no_further_from_fp32_than_plain_bf16(max_tokens, products_count_as_large, monkeypatch):
    if products_count_as_large:
        monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 0)
        monkeypatch.setattr(products, "_SHORTEST_SIDE", 1)
    model = tiny_model(hidden_size=64, head_dim=16, initializer_range=0.05)
    assert_bf16_is_as_close_as_autocast(model, max_tokens)

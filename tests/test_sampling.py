import pytest
import torch
from support import tiny_model

import sapwood as sw

PROMPTS = [[1, 5, 6, 7], [1, 5, 9], [4], [1, 5, 6, 7], [1, 5, 6, 7, 8, 8, 8, 3]]


@pytest.mark.parametrize("layout", ["tree", "packed", "rows"])
def test_what_is_sampled_from_is_what_is_scored(layout):
    policy = sw.load_policy(tiny_model("mistral", sliding_window=5), precision="fp32", layout=layout)
    batch = sw.sample(policy, PROMPTS, n=3, max_new_tokens=20, temperature=1.3, seed=0, stop=[7, 8])
    assert batch["prompt"] == [prompt for prompt in PROMPTS for _ in range(3)]
    assert len(set(batch.lengths)) > 3
    for row, scores in zip(batch, sw.reference.score(policy.model, batch), strict=True):
        assert row["rollout_log_probs"] == pytest.approx(scores["log_probs"].tolist(), abs=1e-4)
        assert not {2, 7, 8} & set(row["response"][:-1])
        assert row["truncated"] == (row["response"][-1] not in (2, 7, 8))
        assert not row["truncated"] or len(row["response"]) == 20


def test_tokens_are_drawn_in_proportion():
    policy = sw.load_policy(tiny_model(), precision="fp32")
    batch = sw.sample(policy, [[3, 4]], n=4000, max_new_tokens=1, seed=1)
    shares = torch.bincount(torch.tensor(batch["response"])[:, 0], minlength=37) / 4000
    expected = policy.model(torch.tensor([[3, 4]])).logits[0, -1].softmax(-1)
    assert ((shares - expected).abs() < 4 * (expected / 4000).sqrt()).all()

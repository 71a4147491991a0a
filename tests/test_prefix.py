"""What a held prefix keeps, and where the gradients of the passes that read it go."""

import torch

from sapwood.policies.prefix import Prefix


def test_nested_prefixes_keep_only_their_own_tokens_and_add_gradients_in_fp32():
    first, second, own = (torch.full((n, 2), n, dtype=torch.bfloat16, requires_grad=True) for n in (3, 2, 1))
    outer = Prefix({"key": first})
    inner = Prefix({"key": second}, outer)
    assert inner["key"][:, 0].tolist() == [3, 3, 3, 2, 2]
    for weight in (256, 1, 1):  # in bf16, 256 + 1 is 256
        (weight * inner.extend("key", own)).sum().backward()
    for prefix, states in ((inner, second), (outer, first)):
        total = prefix._sums["key"]
        assert (total.untyped_storage().nbytes(), total.grad.shape) == (4, states.shape)
        prefix.backward()
        assert (states.grad == 258).all()

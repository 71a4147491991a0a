"""The sampler's half-precision cache: the scores that it gives, and the memory that it takes."""

import weakref
from dataclasses import replace

import pytest
import torch

import sapwood as sw
from sapwood.kernels.pages import Pages
from sapwood.kernels.portable import decoding
from sapwood.kernels.portable.attention import AttentionSettings
from sapwood.kernels.table import PAGED_ATTENTION
from sapwood.models.paged import PageStore
from tests.gpu.support import DTYPES, tiny_model, tiny_policy
from tests.support.pages import plain_attention, random_pages

PROMPTS = [[1, 5, 6, 7, 9, 3], [1, 5, 9]]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_samples_are_scored_as_they_were_drawn_when_keys_have_a_large_bias(any_device, precision):
    """As in Qwen2, the bias sits where positions barely turn it, and so adds the same to all of a query's scores."""
    model = tiny_model("qwen2", eos_token_id=None, rope_parameters={"rope_type": "default", "rope_theta": 1e30})
    with torch.no_grad():
        for layer in model.model.layers:
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                projection.weight[7::8], projection.bias[7::8] = 0, 0
                projection.bias[7::16] = 64  # scores pass 1,024, where fp16 has no fractions left
    policy = tiny_policy(model, any_device, precision)
    assert policy.layout == "tree" and policy.traits.holds
    batch = sw.sample(policy, PROMPTS, n=4, max_new_tokens=8, seed=0)
    scored = torch.cat(list(sw.Learner(policy).score(batch).log_probs))
    assert batch.flat("rollout_log_probs") == pytest.approx(scored.numpy(), abs=0.03)


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_scores_are_never_rounded_to_half_precision(any_device, precision, widens, monkeypatch):
    torch.manual_seed(0)
    queries, keys = (torch.randint(128, (2, 3, n, 64)).to(any_device, DTYPES[precision]) for n in (4, 8))
    keys = keys[:, :, :5].mT  # as in a cache with room to spare
    if widens and any_device.type == "cpu":
        bmm = torch.bmm

        def widening_bmm(a, b, out_dtype):
            # A CPU has no such product, but torch checks its arguments on the meta device.
            return bmm(a.float(), b.float()).to(bmm(a.to("meta"), b.to("meta"), out_dtype=out_dtype).dtype)

        monkeypatch.setattr(torch, "bmm", widening_bmm)
    if not widens or any_device.type == "cpu":
        monkeypatch.setattr(decoding, "_widens_products", lambda x: widens)
    scores = decoding.wide_product(queries, keys)
    assert scores.dtype == torch.float32
    assert torch.equal(scores.double(), queries.double() @ keys.double())


def test_growing_frees_each_layers_pages_before_the_next_are_copied(any_device, monkeypatch):
    store = PageStore(any_device)
    store.grow(3)
    want = [[x.normal_().clone() for x in store.of(layer, (2, 4), 6, torch.float32)] for layer in range(4)]
    old = [weakref.ref(store.of(layer, (2, 4), 6, torch.float32).keys) for layer in range(4)]
    alive, new_empty = [], torch.Tensor.new_empty

    def counting_new_empty(x, *size):
        alive.append(sum(one() is not None for one in old))
        return new_empty(x, *size)

    monkeypatch.setattr(torch.Tensor, "new_empty", counting_new_empty)
    store.grow(7)
    assert alive == [4, 4, 3, 3, 2, 2, 1, 1]
    got = [[x[:3] for x in store.of(layer, (2, 4), 6, torch.float32)] for layer in range(4)]
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("precision", "group", "widths", "options"),
    [
        ("fp32", 3, (24, 40), False),
        ("fp32", 1, (16, 16), True),
        ("bf16", 4, (64, 64), True),
        ("fp16", 20, (8, 8), False),
    ],
)
def test_the_paged_kernel_is_causal_attention_over_each_row(device, precision, group, widths, options):
    dtype = DTYPES.get(precision, torch.float32)
    pages, spans, rows = random_pages(group, 2, *widths, dtype, longest=100)
    query = torch.randn(len(spans.places), 2 * group, widths[0]).to(dtype)
    settings = AttentionSettings(widths[0] ** -0.5, *((17, 2.0, torch.randn(2 * group)) if options else ()))
    want = plain_attention(query, rows, spans, settings)
    settings = replace(settings, sinks=settings.sinks.to(device)) if options else settings
    arguments = query.to(device), Pages(*(x.to(device) for x in pages)), spans, settings
    kernel = PAGED_ATTENTION.fast_kernel(*arguments)
    assert kernel.__name__ == "triton_paged_attention"
    tolerance = {"fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2}[precision]
    torch.testing.assert_close(kernel(*arguments).cpu().double(), want, rtol=0, atol=tolerance)

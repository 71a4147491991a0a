"""The sampler's half-precision cache: the scores that it gives, and the memory that it takes."""

import weakref

import numpy as np
import pytest
import torch

import sapwood as sw
from sapwood.sampling import decoders
from tests.gpu.support import DTYPES, tiny_model, tiny_policy

PROMPTS = [[1, 5, 6, 7, 9, 3], [1, 5, 9]]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_samples_are_scored_as_they_were_drawn_when_keys_have_a_large_bias(any_device, precision, monkeypatch):
    """As in Qwen2, the bias sits where positions barely turn it, and so adds the same to all of a query's scores."""
    monkeypatch.setattr(decoders.TreeDecoder, "_dtype", lambda *_: DTYPES[precision])  # a CPU's cache is fp32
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
        monkeypatch.setattr(decoders, "_widens_products", lambda x: widens)
    scores = decoders._wide_product(queries, keys)
    assert scores.dtype == torch.float32
    assert torch.equal(scores.double(), queries.double() @ keys.double())


def test_dropping_rows_frees_each_layers_cache_before_the_next_is_copied(any_device, monkeypatch):
    policy = tiny_policy(tiny_model(), any_device)
    with torch.no_grad(), policy.running():
        decoder = decoders.TreeDecoder(
            policy, sw.Rollouts.from_rows({"prompt": x, "response": [0]} for x in PROMPTS), 2
        )
        decoder.start()
        decoder.advance(np.arange(4), np.arange(4))
        old = [weakref.ref(x) for cache in (decoder._own, decoder._shared) for x in cache.values()]
        alive, uploads, select = [], [], torch.Tensor.index_select

        def counting_select(x, dim, index):
            if any(x is one() for one in old):
                alive.append(sum(one() is not None for one in old))
                uploads.append(index)
            return select(x, dim, index)

        monkeypatch.setattr(torch.Tensor, "index_select", counting_select)
        decoder.advance(np.array([2, 3]), np.arange(2))
    assert alive == [8, 7, 6, 5, 4, 3, 2, 1]
    assert len(set(map(id, uploads))) == 2


def test_the_cache_keeps_its_tokens_and_grows_by_at_most_256(any_device):
    prompts = sw.Rollouts.from_rows([{"prompt": [1], "response": [0]}])
    policy = tiny_policy(tiny_model(), any_device)
    with policy.running():
        decoder = decoders.TreeDecoder(policy, prompts, 1)
    new, capacities = torch.randn(1100, 3, 2, 4, device=any_device), set()
    for decoder._step in range(len(new)):
        states = decoder._append("key", new[decoder._step])
        capacities.add(decoder._own["key"].shape[2])
    assert sorted(capacities) == [8, 16, 32, 64, 128, 256, 512, 768, 1024, 1280]
    assert torch.equal(states, new.permute(2, 1, 0, 3))

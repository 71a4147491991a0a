"""Device memory, as the stand-in counts it: the bytes of live tensors."""

import gc

import numpy as np
import pytest
import torch

import sapwood as sw
from sapwood.policies.memory import bytes_per_token
from tests.cuda_stand_in import GIB, measure, on_stand_in, run
from tests.support.models import VOCABULARY, tiny_learner, tiny_model


def wide_model():
    """Wide enough that activations outweigh the attention scores, which only the stand-in keeps."""
    return tiny_model(hidden_size=256, intermediate_size=768, num_attention_heads=2, head_dim=128)


def unrelated_rows(count, length=32):
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(count, length))
    tokens[:, 0] = np.arange(count) % VOCABULARY
    return sw.Rollouts.from_rows({"prompt": row[:4], "response": row[4:]} for row in tokens)


@on_stand_in()
def test_a_learner_that_is_dropped_frees_the_device():
    with measure() as usage:
        tiny_learner(precision="bf16", optimizer=torch.optim.AdamW).update(unrelated_rows(2), sw.losses.SFT())
        gc.collect()
    assert usage.peak_bytes > 0
    assert usage.kept_bytes == 0


def default_max_tokens():
    return tiny_learner(wide_model(), precision="bf16").max_tokens


def test_the_default_max_tokens_follows_the_free_memory():
    least, more, most = (run(default_max_tokens, memory=int(size * GIB))[0] for size in (2.25, 2.5, 80))
    assert least < more < most


def peak_of_a_call(learner, rows):
    learner.policy.zero_grad()
    with measure() as usage:
        learner.forward_backward(unrelated_rows(rows), sw.losses.SFT())
    return usage.peak_bytes


@pytest.mark.parametrize(("precision", "checkpointing"), [("fp32", False), ("bf16", False), ("bf16", True)])
@on_stand_in()
def test_a_token_takes_no_more_than_its_estimate(precision, checkpointing):
    policy = sw.load_policy(wide_model(), precision=precision, activation_checkpointing=checkpointing)
    learner = sw.Learner(policy, max_tokens=4096)
    # The difference leaves out what a pass takes whatever its size.
    measured = (peak_of_a_call(learner, 16) - peak_of_a_call(learner, 8)) / (8 * 32)
    assert bytes_per_token(policy) / 4 < measured <= bytes_per_token(policy)

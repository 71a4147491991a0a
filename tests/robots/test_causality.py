"""A module that should decode in parallel, but attends causally."""

import pytest
import torch
from torch import nn

import sapwood as sw
from tests.support.models import tiny_model
from tests.support.robots import BINS, FIRST_ID, TheirOFT, as_rollouts, trajectories


class OnLlama(nn.Module):
    """Like OpenVLA-OFT's own class, it leaves the mask to transformers."""

    def __init__(self, attention, causal):
        super().__init__()
        self.language_model = tiny_model()
        self.language_model.set_attn_implementation(attention)
        if not causal:
            self.language_model.config.is_causal = False

    def forward(self, *, input_ids, attention_mask, pixel_values, proprio):
        words = nn.functional.pad(self.language_model.get_input_embeddings()(input_ids), (0, 0, 0, 7))
        return self.language_model(inputs_embeds=words, attention_mask=torch.ones(words.shape[:2])).logits[:, -8:-2]


class OnTorch(TheirOFT):
    def __init__(self, causal):
        super().__init__(6)
        self.causal = causal

    def logits(self, *inputs):
        super().logits(*inputs, causal=True)  # as a causal encoder of the instruction would
        return super().logits(*inputs, causal=self.causal)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("attention", ["sdpa", "eager", "torch"])
def test_it_is_warned_of_once_with_the_cure(attention, causal, caplog):
    module = OnTorch(causal) if attention == "torch" else OnLlama(attention, causal)
    learner = sw.Learner(sw.load_policy(module, actions=sw.ActionTokens(FIRST_ID, BINS), precision="fp32"))
    learner.score(as_rollouts(trajectories("parallel"), "parallel"))
    assert caplog.text.count("config.is_causal = False") == causal

import numpy as np
import pytest
import torch

from sapwood.rollouts.media import PER_TOKEN, extend_media, media_contents


def processor_output(shape):
    return {
        "pixel_values": torch.ones(4, 3),
        "input_ids": torch.tensor([5, 9, 9]).view(shape),
        "attention_mask": torch.ones(shape, dtype=torch.bool),
        "token_type_ids": torch.tensor([0, 1, 1], dtype=torch.int32).view(shape),
        "mm_token_type_ids": torch.tensor([0, 2, 2]).view(shape),
    }


def test_the_contents_are_what_does_not_follow_the_prompt():
    assert list(media_contents(processor_output((1, 3)))) == ["pixel_values"]


@pytest.mark.parametrize("shape", [(1, 3), (3,)])
@pytest.mark.parametrize("tokens", [[], [7, 8], np.array([7, 8])])
@pytest.mark.parametrize("token_type", [0, 1])
def test_every_tensor_with_a_value_per_token_grows_with_the_text(shape, tokens, token_type):
    media = processor_output(shape)
    extended = extend_media(media, tokens, token_type=token_type)
    assert {name: extended[name].flatten().tolist() for name in PER_TOKEN} == {
        "input_ids": [5, 9, 9, *tokens],
        "attention_mask": [True] * (3 + len(tokens)),
        "token_type_ids": [0, 1, 1] + [token_type] * len(tokens),
        "mm_token_type_ids": [0, 2, 2] + [token_type] * len(tokens),
    }
    for name in PER_TOKEN:
        assert (extended[name].dtype, extended[name].ndim) == (media[name].dtype, len(shape))
    assert extended["pixel_values"] is media["pixel_values"]
    torch.testing.assert_close(media, processor_output(shape))

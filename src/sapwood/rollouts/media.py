"""The tensors in a row's `media` that hold one value for each token of its prompt.

A processor returns them beside the pixels, with shape [1, L] or [L] for a prompt of L tokens. They describe the
prompt and not the images, so they follow the prompt when it grows, and never tell two images apart.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

PER_TOKEN = frozenset({"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"})


def media_contents(media: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that are not per token: pixels, their sizes, a robot's state and so on."""
    return {name: tensor for name, tensor in media.items() if name not in PER_TOKEN}


def extend_media(
    media: Mapping[str, Tensor], tokens: Sequence[int] | np.ndarray, *, token_type: int = 0
) -> dict[str, Tensor]:
    """The media of the prompt followed by the text token ids `tokens`.

    The new tokens are attended to, and have the type `token_type`. Processors give 0 to a prompt's text. PaliGemma
    needs 1 for a response, as its tokens of type 0 all see each other. Each tensor keeps its dtype, its device and
    its number of dimensions, and those that are not per token are the very same objects.
    """
    extended = dict(media)
    for name in PER_TOKEN.intersection(media):
        tensor = media[name]
        shape = (*tensor.shape[:-1], len(tokens))
        if name == "input_ids":
            added = tensor.new_tensor(tokens).expand(shape)
        elif name == "attention_mask":
            added = tensor.new_ones(shape)
        else:
            added = tensor.new_full(shape, token_type)
        extended[name] = torch.cat([tensor, added], dim=-1)
    return extended

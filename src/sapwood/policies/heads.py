"""Finding out what a model does between its output layer and its logits, by watching it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sapwood.kernels.softmax import Shaping
from sapwood.policies.patching import replaced

_SMALL, _HUGE = 2.0**-14, 1e30


@dataclass(frozen=True)
class HeadForm:
    vocabulary: int  # some models cut off the padding of their output layer
    scale: float = 1.0
    soft_cap: float | None = None
    fusable: bool = True  # whether a linear layer and the above are all there is to it


@torch.no_grad()
def head_form(model: Any) -> HeadForm:
    """Puts known numbers in place of the output layer's, and reads a scale and a soft cap off the logits."""
    layer, ids = model.get_output_embeddings(), torch.zeros(1, 3, dtype=torch.long, device=model.device)
    if type(layer) is not nn.Linear:
        return HeadForm(model(input_ids=ids, use_cache=False).logits.shape[-1], fusable=False)
    raw = torch.linspace(-60, 60, layer.out_features, device=model.device).repeat(1, 3, 1)
    raw[0, 0], raw[0, 1] = _SMALL, _HUGE
    with replaced(layer, "forward", lambda hidden: raw.clone()):
        logits = model(input_ids=ids, use_cache=False).logits[0].float()
    slope, top = float(logits[0, 0]) / _SMALL, float(logits[1, 0])
    form = HeadForm(logits.shape[-1], 1.0 if abs(slope - 1) < 1e-6 else slope, top if top < _HUGE**0.5 else None)
    expected, _ = Shaping(None, form.scale, form.soft_cap).apply(raw[0, :, : form.vocabulary])
    if expected.shape == logits.shape and torch.allclose(expected, logits, rtol=1e-5, atol=1e-6):
        return form
    return HeadForm(form.vocabulary, fusable=False)

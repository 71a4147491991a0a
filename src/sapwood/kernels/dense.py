"""A decoder whose layers are like Llama's, described by its weights, so that one kernel can run them all.

Each layer adds attention and then a SwiGLU MLP to the hidden states, each after an RMS norm. Attention has rotary
positions, and may have a window and a norm of each query's and key's head. H heads and K key-value heads of width D.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class DenseShape:
    hidden_width: int
    inner_width: int  # of the MLP
    heads: int
    key_heads: int
    head_width: int
    scale: float  # of attention's scores
    epsilon: float  # of every norm


@dataclass(frozen=True)
class DenseLayer:
    """Matrices are [outputs, inputs]."""

    attention_norm: Tensor
    qkv: Tensor  # [(H + 2 K) * D, hidden]
    output: Tensor
    mlp_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    qkv_bias: Tensor | None = None
    output_bias: Tensor | None = None
    query_norm: Tensor | None = None  # [D]
    key_norm: Tensor | None = None
    window: int | None = None

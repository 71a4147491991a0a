"""How many tokens fit in one pass.

On a GPU this is an estimate from the shapes of the weights. Measuring a trial pass would need a batch that suits
the policy, and every rank of a sharded one.
"""

from typing import Any

import torch
from torch import nn

from sapwood.distributed.access import free_bytes, is_sharded, local, sharding_of
from sapwood.policies.base import Policy

# On a CPU, matrix products gain little from more, and the activations stay within reach of a laptop.
_CPU_TOKENS = 3072
_PREFILL_TOKENS = 2048
# On a GPU they gain nothing past the first. A frozen policy gets less: it does not know of the learning one beside it.
_MOST_TOKENS, _MOST_FROZEN_TOKENS, _FEWEST_TOKENS = 32768, 8192, 256
_SHARE_OF_FREE, _FROZEN_SHARE_OF_FREE = 0.85, 0.125
# A chunk of logits, and the workspaces of cuBLAS and NCCL.
_SCRATCH = 2 << 30
# What a layer keeps for the way back, for each input and output of its matrices, by the size of the compute dtype.
# The first are for transformers' own layers, and the second for those that the GPU's kernels take.
_BYTES_KEPT, _FUSED_BYTES_KEPT = {2: 5, 4: 8}, {2: 3, 4: 8}
_PATCHES_PER_TOKEN = 4


def default_max_tokens(policy: Policy) -> int:
    return tokens_that_fit(policy, free_bytes(policy.device)) if policy.device.type == "cuda" else _CPU_TOKENS


def prefill_tokens(policy: Policy) -> int:
    """For the sampler's prompts. It is fixed, so that a sample does not depend on what else is on the device."""
    return 2 * _PREFILL_TOKENS if policy.device.type == "cuda" else _PREFILL_TOKENS


def tokens_that_fit(policy: Policy, free: int) -> int:
    share, most = (_SHARE_OF_FREE, _MOST_TOKENS) if policy.trainable() else (_FROZEN_SHARE_OF_FREE, _MOST_FROZEN_TOKENS)
    tokens = max(_FEWEST_TOKENS, min(most, int(share * (free - bytes_to_come(policy)) / bytes_per_token(policy))))
    # Its four leading bits, so that a little more or less free memory seldom changes how a batch is cut.
    return tokens - tokens % (1 << tokens.bit_length() - 4)


def bytes_to_come(policy: Policy) -> int:
    """What an update will allocate whatever its passes' size. It assumes two moments for each weight, as in Adam."""
    sharding, size = sharding_of(policy), _itemsize(policy)
    learning = [parameter for _, parameter in policy.trainable()]
    total = _SCRATCH
    if not (sharding and sharding.offload):
        total += sum(local(p).nbytes * (2 + (p.grad is None)) for p in learning)
    layers = [list(layer.parameters()) for layer in sharding.layers] if sharding else []
    in_layers = {id(p) for layer in layers for p in layer}
    for p in policy.parameters():
        if id(p) not in in_layers:
            total += p.numel() * size * (p.itemsize != size)  # its copy for the products
            total += p.numel() * p.itemsize * (1 + p.requires_grad) * is_sharded(p)  # itself and its gradient, whole
    # This layer and the next are gathered and copied out, and two layers' gradients are on their way.
    total += max((sum(p.numel() for p in layer) for layer in layers), default=0) * (4 * size + 8)
    # Autograd makes a whole new gradient, the embedding's above all, before it adds that to the old one.
    return total + 2 * max((p.numel() * p.itemsize for p in learning), default=0)


def bytes_per_token(policy: Policy) -> int:
    size, visual = _itemsize(policy), set(policy.vision_modules())
    config: Any = getattr(policy.model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else None
    blocks = policy.blocks() or [policy.model]
    experts = max(_setting(config, name) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk"))
    kept = [_bytes_kept(policy, x) * _edges(x, experts) * (_PATCHES_PER_TOKEN if x in visual else 1) for x in blocks]
    width = _setting(config, "hidden_size")
    if not policy.trainable():
        total = max(kept)
    elif policy.activation_checkpointing:
        total = 4 * width * len(blocks) + 2 * max(kept)
    else:
        total = sum(kept) + max(kept)  # the last is for the gradients that pass through a layer
    if policy.layout == "rows":
        total *= 2  # recurrent layers and eager attention keep more than their matrices tell
    elif heads := _setting(config, "num_attention_heads"):
        # Held keys and values, their fp32 gradients, and the copy that a pass joins to its own.
        keys = (_setting(config, "num_key_value_heads") or heads) * (_setting(config, "head_dim") or width // heads)
        total += 2 * keys * len(blocks) * (2 * size + 4)
    if (traits := getattr(policy, "traits", None)) and traits.head.path != "fused":
        total += traits.head.vocabulary * 16  # logits, the scored ones among them, and both their gradients
    return max(1, total + 32 * width) * getattr(policy, "positions_per_token", 1)


def _bytes_kept(policy: Policy, block: nn.Module) -> int:
    traits, layers = getattr(policy, "traits", None), getattr(policy, "fused", None)
    is_fused = traits and traits.fused and layers and layers.covers_on_gpu(block, policy.device)
    return (_FUSED_BYTES_KEPT if is_fused else _BYTES_KEPT)[_itemsize(policy)]


def _itemsize(policy: Policy) -> int:
    return (policy.compute_dtype or torch.float32).itemsize


def _setting(config: Any, name: str) -> int:
    """0 if it is absent, and the largest if it is a list."""
    # Asking the configuration itself for a setting that some layers override is an error.
    value = (config and vars(config).get(config.attribute_map.get(name, name))) or 0
    return max(value) if isinstance(value, list | tuple) else value


def _edges(block: nn.Module, experts_per_token: int) -> int:
    """The inputs and outputs of the matrices that one token goes through."""
    weights = (p for x in block.modules() if not isinstance(x, nn.Embedding) for p in x.parameters(recurse=False))
    return sum(sum(p.shape[-2:]) * (max(1, experts_per_token) if p.ndim == 3 else 1) for p in weights if p.ndim > 1)

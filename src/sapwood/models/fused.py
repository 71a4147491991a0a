"""Faster equivalents of a model's common layers, in place only while sapwood runs it.

A layer is recognised by its code: most families' norms and MLPs compile to the very instructions of Llama's.
Whatever differs by one instruction keeps its own.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama

from sapwood.kernels import gpu
from sapwood.kernels.cpu import layers
from sapwood.kernels.cpu.library import takes
from sapwood.kernels.head import Head
from sapwood.kernels.linear import Weight, embedding, linear
from sapwood.models.stand_in import stand_in
from sapwood.models.swaps import replaced

_SILU = (nn.SiLU, type(ACT2FN["silu"]))
# Finding the last layer's read positions costs two copies, which a few spared rows would not repay.
_READ_SHARE_TO_TRIM = 0.9
# torch's grouped product refuses matrices whose rows are not a multiple of this many bytes.
_GROUPED_ALIGNMENT = 16


class FusedLayers:
    def __init__(self, model: Any) -> None:
        self._model = model
        #: Whether weight gradients may go straight into `.grad`. Sharding needs them to pass through autograd.
        self.in_place = True
        self._copies: dict[tuple[Tensor, torch.dtype], Tensor] | None = None
        self._read: Tensor | None = None
        blocks = (x for x in model.modules() if _same_code(type(x).forward, llama.LlamaDecoderLayer.forward))
        self._before_products = {norm for x in blocks for norm in (x.input_layernorm, x.post_attention_layernorm)}

    @contextmanager
    def installed(self, checkpointing: bool) -> Iterator[None]:
        """The weights must not change inside it: their half-precision copies are made once."""
        with ExitStack() as stack:
            stack.enter_context(replaced(self, "_copies", {}))
            modules = list(self._model.modules())
            for module in modules:
                if "forward" not in vars(module) and (forward := self._faster(module)):
                    stack.enter_context(replaced(module, "forward", partial(forward, module)))
            for source in {sys.modules.get(type(module).__module__) for module in modules}:
                if (own := getattr(source, "apply_rotary_pos_emb", None)) and _rotates_halves(own):
                    stack.enter_context(replaced(source, "apply_rotary_pos_emb", partial(_rotary, own)))
            # Checkpointing would call the last MLP again when `reading` has ended.
            if not checkpointing and (mlp := self._last_mlp()):
                stack.enter_context(replaced(mlp, "forward", partial(self._where_read, mlp.forward)))
            yield

    @contextmanager
    def reading(self, places: Tensor) -> Iterator[None]:
        """During one forward call over [1, N] tokens: only these positions' outputs are read."""
        with replaced(self, "_read", places):
            yield

    def head(self, head: Head) -> Head:
        if self._copies is None or not isinstance(head.weight, nn.Parameter):
            return head
        return replace(head, prepared=self._weight(head.weight, head.dtype or head.weight.dtype))

    def covers_on_gpu(self, block: nn.Module, device: torch.device) -> bool:
        """Whether the block is like Llama's throughout, and GPU kernels take its norms and its MLP."""
        if not _same_code(type(block).forward, llama.LlamaDecoderLayer.forward):
            return False
        parts = [block.get_submodule("mlp"), *(x for x in block.modules() if list(x.parameters(recurse=False)))]
        if not all("forward" not in vars(part) and self._faster(part) for part in parts):
            return False
        return gpu.takes(torch.empty(1, device=device)) and all(gpu.verdicts.values())

    def _faster(self, module: nn.Module) -> Callable[..., Tensor] | None:
        if type(module) is nn.Linear:
            return self._linear
        if type(module) is nn.Embedding and not (module.max_norm or module.sparse or module.scale_grad_by_freq):
            return self._embedding
        if _same_code(type(module).forward, llama.LlamaRMSNorm.forward):
            return partial(_rms_norm, feeds_products=module in self._before_products)
        if _same_code(type(module).forward, llama.LlamaMLP.forward) and type(module.act_fn) in _SILU:
            bare = all(map(_is_bare, (module.gate_proj, module.up_proj, module.down_proj)))
            return self._mlp if bare and not _has_hooks(module.act_fn) else None
        return self._experts if _is_grouped(module) else None

    def _last_mlp(self) -> Any:
        """Nothing mixes tokens after it, so it is needed only where the output is read."""
        stack = getattr(self._model.get_decoder(), "layers", None) if hasattr(self._model, "get_decoder") else None
        if not stack or not _same_code(type(stack[-1]).forward, llama.LlamaDecoderLayer.forward):
            return None
        return stack[-1].mlp if _same_code(type(stack[-1].mlp).forward, llama.LlamaMLP.forward) else None

    def _where_read(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        # A sharded pass may hold only a slice of the tokens, and needs every rank to reach every weight.
        if self._read is None or not self.in_place or len(self._read) > _READ_SHARE_TO_TRIM * x.shape[1]:
            return forward(x)
        some = forward(x.index_select(1, self._read))
        return some.new_zeros(x.shape).index_copy_(1, self._read, some)

    def _is_plain(self, parameter: Any) -> bool:
        """Whether it is whole, stays the same object from pass to pass, and has no hook that awaits its gradient."""
        is_hooked = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        return self.in_place and type(parameter) is nn.Parameter and not is_hooked

    def _weight(self, parameter: Tensor, dtype: torch.dtype) -> Weight:
        lasting = self._is_plain(parameter)
        if parameter.dtype == dtype or not lasting or self._copies is None:
            return Weight(parameter, parameter.detach().to(dtype), lasting)
        if (parameter, dtype) not in self._copies:
            self._copies[parameter, dtype] = parameter.detach().to(dtype)
        return Weight(parameter, self._copies[parameter, dtype], lasting)

    def _linear(self, module: nn.Linear, x: Tensor) -> Tensor:
        dtype = _product_dtype(x, module.weight)
        if dtype is None:
            return nn.Linear.forward(module, x)
        return linear(x, self._weight(module.weight, dtype), module.bias)

    def _embedding(self, module: nn.Embedding, ids: Tensor) -> Tensor:
        # On a GPU, adding rows in place would use atomics, whose order changes from run to run.
        if self._is_plain(module.weight) and ids.is_cpu and ids.numel():
            return embedding(ids, module.weight, module.padding_idx)
        return nn.Embedding.forward(module, ids)

    def _experts(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        """transformers' grouped product ignores autocast and runs in the weights' dtype: fp32, if they learn."""
        weights: dict[str, Tensor | None] = dict(module._parameters)
        for name, weight in module._parameters.items():
            if weight is not None and (dtype := _grouped_dtype(weight)):
                weights[name] = stand_in(self._weight(weight, dtype).factor, weight)
        with replaced(module, "_parameters", weights):
            return type(module).forward(module, *args, **kwargs)

    def _mlp(self, module: Any, x: Tensor) -> Tensor:
        dtype = _product_dtype(x, module.gate_proj.weight)
        if dtype is not None and gpu.takes(x):
            x = x.to(dtype)
            gates, ups = module.gate_proj(x), module.up_proj(x)
            swiglu = gpu.swiglu_for(gates)
            return module.down_proj(swiglu(gates, ups) if swiglu else module.act_fn(gates) * ups)
        if dtype not in (torch.float32, torch.bfloat16) or not takes(x):
            return type(module).forward(module, x)
        parts = module.gate_proj, module.up_proj, module.down_proj
        return layers.gated_mlp(x, *(self._weight(part.weight, dtype) for part in parts))


@lru_cache(maxsize=64)
def _rotates_halves(rotary: Callable[..., Any]) -> bool:
    """transformers wraps this function out of sight, but it is linear and has no state, so one trial tells."""
    q, k, cos, sin = torch.arange(96.0, device="cpu").square().sin().view(4, 1, 1, 3, 8)
    try:
        pairs = zip(rotary(q, k, cos[0], sin[0]), llama.apply_rotary_pos_emb(q, k, cos[0], sin[0]), strict=True)
        return all(torch.equal(got, want) for got, want in pairs)
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        return False


def _same_code(function: Any, other: Any) -> bool:
    code = getattr(unwrap(function), "__code__", None)
    return code is not None and _instructions(code) == _instructions(unwrap(other).__code__)


@cache
def _instructions(code: Any) -> tuple[Any, ...]:
    constants = tuple(str if isinstance(constant, str) else constant for constant in code.co_consts)  # less docstrings
    return code.co_code, code.co_names, constants, code.co_varnames[: code.co_argcount]


def _is_bare(layer: Any) -> bool:
    return type(layer) is nn.Linear and layer.bias is None and not _has_hooks(layer)


def _is_grouped(module: nn.Module) -> bool:
    """Whether it is a layer's experts, which transformers may multiply in one grouped product."""
    implementation = getattr(vars(module).get("config"), "_experts_implementation", None)
    return "is_transposed" in vars(module) and implementation in ("auto", "grouped_mm")


def _grouped_dtype(weight: Tensor) -> torch.dtype | None:
    """What to round the experts' [E, a, b] matrices to. None leaves a weight as it is."""
    kind = weight.device.type
    if (
        weight.ndim != 3
        or weight.dtype != torch.float32
        or not (_rounds_experts(kind) and torch.is_autocast_enabled(kind))
    ):
        return None
    dtype = torch.get_autocast_dtype(kind)
    return None if any(width * dtype.itemsize % _GROUPED_ALIGNMENT for width in weight.shape[1:]) else dtype


def _rounds_experts(device_type: str) -> bool:
    return device_type == "cuda"


def _has_hooks(layer: Any) -> bool:
    return any((layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks))


def _product_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """What torch's own linear layer would multiply in. None leaves an unusual case to it."""
    if type(weight) is not nn.Parameter or not x.numel() or weight.dtype == torch.float64:
        return None
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype if x.dtype == weight.dtype else None


def _rms_norm(module: Any, hidden_states: Tensor, *, feeds_products: bool) -> Tensor:
    # Matrix products would each round the result to their own dtype, in a sweep and a copy of their own.
    dtype = (feeds_products and _product_dtype(hidden_states, module.weight)) or hidden_states.dtype
    if kernel := gpu.rms_norm_for(hidden_states, module.weight, dtype):
        return kernel(hidden_states, module.weight, module.variance_epsilon, dtype)
    if takes(hidden_states, module.weight) and module.weight.shape == hidden_states.shape[-1:]:
        rounded = feeds_products and dtype == torch.bfloat16
        return layers.rms_norm(hidden_states, module.weight, module.variance_epsilon, rounded)
    return type(module).forward(module, hidden_states)


def _rotary(own: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    one_row = q.ndim == 4 and len(q) == 1 and cos.shape == sin.shape == (1, *q.shape[2:]) and q.shape[3] % 2 == 0
    if not (more or named or cos.requires_grad) and one_row:
        rows = [x.squeeze(0).transpose(0, 1) for x in (q, k)]
        first, second = (gpu.rotate_for(x, cos) or (layers.rotate if takes(x, cos) else None) for x in rows)
        if first and second:
            turned = first(rows[0], cos[0], sin[0]), second(rows[1], cos[0], sin[0])
            return tuple(x.transpose(0, 1)[None] for x in turned)
    return own(q, k, cos, sin, *more, **named)

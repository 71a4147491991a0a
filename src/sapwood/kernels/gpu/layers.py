"""RMS norm, SwiGLU and rotary positions in Triton: one pass over memory, in fp32, rounded once.

As PyTorch operations they take a pass for every step, and move several times the bytes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from sapwood.kernels.gpu.functions import dense

_TILE = 4096  # elements, in as many whole rows as fit
_NORM_PROGRAMS = 1024  # in the backward pass, each adds up the weight's gradient over its rows


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Over the last dimension. The result has this `dtype`."""
    return _RMSNorm.apply(dense(x), dense(weight), float(epsilon), dtype)


def swiglu(gates: Tensor, ups: Tensor) -> Tensor:
    """silu(gates) * ups."""
    return _SwiGLU.apply(dense(gates), dense(ups))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` [N, heads, D] turned by the constant `cos` and `sin` [N, D], with its halves as the pairs."""
    cos, sin = (dense(table.expand(len(x), x.shape[2]), cos.dtype) for table in (cos, sin))
    return _Rotate.apply(x, cos, sin, False)


@triton.jit
def _tile(block: tl.tensor, n_rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """A column of 64-bit row numbers, a row of column numbers, and where both are in range."""
    rows, columns = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    return rows, columns, (rows < n_rows) & (columns < WIDTH)


@triton.jit
def _read(places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(places, inside, 0.0).to(tl.float32)


@triton.jit
def _norm_factor(x: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]


@triton.jit(do_not_specialize=["n_rows"])
def _norm(
    y: tl.tensor, x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor,
    n_rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = _tile(tl.program_id(0), n_rows, WIDTH, PADDED, ROWS)
    tile = _read(x + rows * WIDTH + columns, inside)
    tile *= _norm_factor(tile, epsilon, WIDTH)
    tl.store(y + rows * WIDTH + columns, tile * _read(weight + columns, columns < WIDTH), inside)


@triton.jit(do_not_specialize=["n_rows"])
def _norm_backward(
    d_x: tl.tensor, d_weights: tl.tensor, d_y: tl.tensor, x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor,
    n_rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    d_weight = tl.zeros([ROWS, PADDED], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows, columns, inside = _tile(tl.cast(block, tl.int32), n_rows, WIDTH, PADDED, ROWS)
        tile, d_tile = _read(x + rows * WIDTH + columns, inside), _read(d_y + rows * WIDTH + columns, inside)
        factor = tl.where(rows < n_rows, _norm_factor(tile, epsilon, WIDTH), 0.0)  # epsilon may be 0
        tile *= factor
        d_weight += d_tile * tile
        d_tile *= _read(weight + columns, columns < WIDTH)
        along = tl.sum(d_tile * tile, 1)[:, None] / WIDTH
        tl.store(d_x + rows * WIDTH + columns, (d_tile - tile * along) * factor, inside)
    own = tl.arange(0, PADDED)
    tl.store(d_weights + tl.program_id(0) * WIDTH + own, tl.sum(d_weight, 0), own < WIDTH)


@triton.jit
def _swiglu(
    y: tl.tensor, d_gates: tl.tensor, d_ups: tl.tensor, gates: tl.tensor, ups: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `y`. With `d_gates` and `d_ups`, reads it as the upstream gradient, and writes those."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gate, up = _read(gates + places, inside), _read(ups + places, inside)
    sigmoid = 1 / (1 + tl.exp(-gate))
    if d_gates is None:
        tl.store(y + places, gate * sigmoid * up, inside)
    else:
        d_y = _read(y + places, inside) * sigmoid
        tl.store(d_gates + places, d_y * up * (1 + gate * (1 - sigmoid)), inside)
        tl.store(d_ups + places, d_y * gate, inside)


@triton.jit(do_not_specialize=["n_rows"])
def _rotate(
    y: tl.tensor, x: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEADS: tl.constexpr, BACKWARD: tl.constexpr,
    n_rows: tl.tensor, HALF: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = _tile(tl.program_id(0), n_rows, HALF, PADDED, ROWS)
    places, angles = rows * (2 * HALF) + columns, rows // HEADS * (2 * HALF) + columns
    low, high = _read(x + places, inside), _read(x + places + HALF, inside)
    into_low, into_high = -_read(sin + angles, inside), _read(sin + angles + HALF, inside)
    if BACKWARD:
        into_low, into_high = into_high, into_low
    tl.store(y + places, low * _read(cos + angles, inside) + high * into_low, inside)
    tl.store(y + places + HALF, high * _read(cos + angles + HALF, inside) + low * into_high, inside)


def _tiling(x: Tensor, width: int, elements: int = _TILE) -> tuple[int, tuple[int, int, int, int]]:
    """The number of tiles in `x`, and the kernels' last arguments."""
    n_rows = x.numel() // x.shape[-1]
    padded = triton.next_power_of_2(width)
    rows = max(1, elements // padded)
    return triton.cdiv(n_rows, rows), (n_rows, width, padded, rows)


def _launch(kernel: Any, grid: tuple[int, ...], output: Tensor, *arguments: Any) -> None:
    with torch.cuda.device_of(output):
        kernel[grid](output, *arguments, num_warps=8 if output.shape[-1] <= _TILE else 16, enable_fp_fusion=True)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        y = torch.empty_like(x, dtype=dtype)
        tiles, sizes = _tiling(x, len(weight))
        _launch(_norm, (tiles,), y, x, weight, epsilon, *sizes)
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        tiles, sizes = _tiling(x, len(weight))
        programs = min(tiles, _NORM_PROGRAMS)
        d_x = torch.empty_like(x)
        d_weights = x.new_empty(programs, len(weight), dtype=torch.float32)
        _launch(_norm_backward, (programs,), d_x, d_weights, dense(d_y), x, weight, ctx.epsilon, *sizes)
        return d_x, d_weights.sum(0) if ctx.needs_input_grad[1] else None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor) -> Tensor:
        y = torch.empty_like(gates)
        width, block = gates.shape[-1], _TILE // 2
        ctx.grid = gates.numel() // width, triton.cdiv(width, block)
        ctx.sizes = width, block
        _launch(_swiglu, ctx.grid, y, None, None, gates, ups, *ctx.sizes)
        ctx.save_for_backward(gates, ups)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor]:
        gates, ups = ctx.saved_tensors
        gradients = torch.empty_like(gates), torch.empty_like(ups)
        _launch(_swiglu, ctx.grid, dense(d_y), *gradients, gates, ups, *ctx.sizes)
        return gradients


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        y = x.new_empty(x.shape)
        tiles, sizes = _tiling(x, x.shape[2] // 2, _TILE // 2)
        _launch(_rotate, (tiles,), y, dense(x), cos, sin, x.shape[1], backward, *sizes)
        ctx.cos, ctx.sin, ctx.transposed = cos, sin, backward
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(d_y, ctx.cos, ctx.sin, not ctx.transposed), None, None, None

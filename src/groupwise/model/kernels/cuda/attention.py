"""Attention of each token over its ancestors, and the write to the KV cache, as PyTorch functions."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from groupwise.model.kernels.cuda.attention_backward import differentiate_keys, differentiate_queries
from groupwise.model.kernels.cuda.attention_forward import attend, join_splits, load_rows, store_rows
from groupwise.model.kernels.cuda.launch import (
    Number,
    Pointer,
    blocks_for,
    kernel,
    launch,
    padded,
    program_rows,
)
from groupwise.model.kernels.gradients import sinks_gradient
from groupwise.model.tree import Spans

Scaling = tuple[int, float, float]  # window, factor, soft cap or 0

_NO_WINDOW = 1 << 30
_LEAST_SIDE = 16  # of a tile that is multiplied
_STORED_ROWS = 16
# With fewer programs than this, a decode step splits its paths until it has four times as many.
_FEW_PROGRAMS, _MOST_SPLITS = 512, 32


def _strided(*tensors: Tensor) -> list[Any]:
    """Each [tokens, heads, width] tensor, followed by its token stride and its head stride."""
    if any(tensor.stride(2) != 1 for tensor in tensors):
        raise ValueError("attention needs tensors whose last dimension is contiguous")
    return [part for tensor in tensors for part in (tensor, *tensor.stride()[:2])]


def _widths(k: Tensor, v: Tensor) -> dict[str, int]:
    blocks = {"K_BLOCK": padded(k.shape[2], _LEAST_SIDE), "V_BLOCK": padded(v.shape[2], _LEAST_SIDE)}
    return {"K_WIDTH": k.shape[2], "V_WIDTH": v.shape[2], **blocks}


def _shape(q: Tensor, k: Tensor, v: Tensor, scaling: Scaling) -> dict[str, int]:
    heads = q.shape[1]
    return {"HEADS": heads, "GROUP": heads // k.shape[1], "CAPPED": bool(scaling[2]), **_widths(k, v)}


def _tiles(k: Tensor, v: Tensor) -> tuple[int, int, int]:
    """The long and the short side of a tile of scores, and its warps, within sm89's shared memory."""
    head_bytes = padded(max(k.shape[2], v.shape[2])) * k.itemsize
    if k.dtype == torch.float32:  # without tensor cores, the operands sit in registers
        return (32 if head_bytes <= 512 else 16), 16, 8
    return (64, 64, 4) if head_bytes <= 256 else (64, 32, 8) if head_bytes <= 512 else (16, 16, 8)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, scaling: Scaling, exact: bool, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    shape, (lanes, keys, warps), splits = _shape(q, k, v, scaling), _tiles(k, v), 1
    # Fewer lanes spread a row's sum over the threads in another way, so an exact run pads them instead.
    if not exact and spans.page_bits and spans.longest * shape["GROUP"] <= _LEAST_SIDE:
        lanes, warps, programs = _LEAST_SIDE, 4, len(spans.table) * k.shape[1]
        splits = min(_MOST_SPLITS, padded(4 * _FEW_PROGRAMS // programs)) if programs < _FEW_PROGRAMS else 1
    out = q.new_empty(*q.shape[:2], v.shape[2])
    parts = out if splits == 1 else q.new_empty(*q.shape[:2], splits, v.shape[2], dtype=torch.float32)
    normalisers = q.new_empty(parts.shape[:-1], dtype=torch.float32)
    blocks = blocks_for(spans.longest * shape["GROUP"], lanes)
    tables = spans.table, spans.paths, blocks, spans.page_bits
    arguments = *_strided(q, k, v), parts, normalisers, sinks, *tables, *scaling
    tiles = {"LANES": lanes, "KEYS": keys, "SPLITS": splits, "num_warps": warps, "num_stages": 3}
    launch(attend, (len(spans.table) * blocks, k.shape[1], splits), *arguments, **shape, **tiles)
    if splits > 1:
        widths = {name: shape[name] for name in ("V_WIDTH", "V_BLOCK")}
        launch(join_splits, (q.shape[:2].numel(),), parts, normalisers, out, **widths, SPLITS=splits)
    return out, normalisers


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spans: Spans,
        scaling: Scaling,
        exact: bool,
        sinks: Tensor | None,
    ) -> Tensor:
        out, normalisers = _forward(q, k, v, spans, scaling, exact, sinks)
        ctx.save_for_backward(q, k, v, out, normalisers, sinks)
        ctx.settings = spans, scaling
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, normalisers, sinks), (spans, scaling) = ctx.saved_tensors, ctx.settings
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
        shared = q, k, v, gradient.contiguous(), normalisers, torch.empty_like(normalisers)
        shape, (long, short, warps) = _shape(q, k, v, scaling), _tiles(k, v)
        # A program holds twice the forward pass's tiles, so it takes half as much at each step.
        short, options = max(_LEAST_SIDE, short // 2), {**shape, "num_warps": warps, "num_stages": 2}
        blocks = blocks_for(spans.longest * shape["GROUP"], long)
        arguments = *shared, out, d_q, spans.table, spans.paths, blocks, *scaling
        grid = len(spans.table) * blocks, k.shape[1]
        launch(differentiate_queries, grid, *arguments, LANES=long, KEYS=short, **options)
        arguments = *shared, d_k, d_v, spans.positions, spans.end, len(k), *scaling
        grid = blocks_for(len(k), long), k.shape[1]
        launch(differentiate_keys, grid, *arguments, LANES=short, KEYS=long, **options)
        d_sinks = None
        if ctx.needs_input_grad[6]:
            d_sinks = sinks_gradient(sinks, normalisers * math.log(2), out, gradient)
        return d_q, d_k, d_v, None, None, None, d_sinks


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Spans,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None = None,
    exact: bool = True,
) -> Tensor:
    scaling = min(window or _NO_WINDOW, _NO_WINDOW), float(scale), float(cap or 0)
    if not torch.is_grad_enabled():
        return _forward(q, k, v, spans, scaling, exact, sinks)[0]
    result: Tensor = _Attention.apply(q, k, v, spans, scaling, exact, sinks)  # type: ignore[no-untyped-call]
    return result


def fastest_attention(*arguments: Any) -> Tensor:
    """`attention` with smaller tiles for decoding, which is not batch-invariant."""
    return attention(*arguments, exact=False)  # type: ignore[misc]


@kernel("tokens")
def _store(
    keys: Pointer,
    keys_slot: Number,
    keys_head: Number,
    values: Pointer,
    values_slot: Number,
    values_head: Number,
    k: Pointer,
    k_token: Number,
    k_head: Number,
    v: Pointer,
    v_token: Number,
    v_head: Number,
    slots: Pointer,
    tokens: Number,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    K_WIDTH: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_WIDTH: tl.constexpr,
    V_BLOCK: tl.constexpr,
) -> None:
    row = program_rows(tl.program_id(0), ROWS)
    token, head = row // HEADS, row % HEADS
    exists = token < tokens
    slot = tl.load(slots + token, exists, 0)
    new_keys = load_rows(k, token * k_token + head * k_head, exists, K_WIDTH, K_BLOCK)
    new_values = load_rows(v, token * v_token + head * v_head, exists, V_WIDTH, V_BLOCK)
    store_rows(keys, slot * keys_slot + head * keys_head, exists, new_keys, K_WIDTH, K_BLOCK)
    store_rows(values, slot * values_slot + head * values_head, exists, new_values, V_WIDTH, V_BLOCK)


def store_(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    tokens, heads, _ = k.shape
    grid, arguments = (blocks_for(tokens * heads, _STORED_ROWS),), _strided(keys, values, k, v)
    launch(_store, grid, *arguments, slots, tokens, HEADS=heads, ROWS=_STORED_ROWS, **_widths(k, v))

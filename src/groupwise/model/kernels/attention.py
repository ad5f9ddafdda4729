"""Attention of each token over its ancestors.

The lanes of a vector are queries, so sums over keys run in the order of their positions. Keys come in
tiles cut at fixed positions, and a key that a query does not see adds an exact zero. A token therefore
gets the same bits alone, while decoding, as in the middle of a tree.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from groupwise.model.kernels.blocks import clear, copy, fetch, release, scratch, transpose
from groupwise.model.kernels.functions import exp, maximum, tanh
from groupwise.model.kernels.jit import kernel, routine, threads_for
from groupwise.model.kernels.simd import LANES, Pointer, Vector, floats_at, fma, if_less, load, splat, store
from groupwise.model.kernels.tiles import PANEL, TILE_ROWS, multiply, multiply_transposed
from groupwise.model.tree import Indices, Spans

Heads = tuple[int, int, int, int]  # address, token stride, head stride, width
Shape = tuple[int, int, int]  # key heads, query heads for each, window
Scaling = tuple[float, float]  # factor, soft cap or 0

_KEYS = 64
_NO_WINDOW = 1 << 24
_LOWEST = -1e30


@routine
def _row(heads: Heads, token: int, head: int) -> Pointer:
    return floats_at(heads[0]) + (token * heads[1] + head * heads[2])


@routine
def _lane_row(heads: Heads, first_token: int, key_head: int, group: int, lane: int) -> Pointer:
    """Lanes count through a span's tokens, and within a token through the heads that share a key head."""
    return _row(heads, first_token + lane // group, key_head * group + lane % group)


@routine
def _gather_keys(heads: Heads, head: int, paths: Indices, first: int, count: int, target: Pointer) -> None:
    for index in range(count):
        copy(_row(heads, paths[first + index], head), target + index * heads[3], heads[3], False)


@routine
def _gather_lanes(
    heads: Heads, token: int, head: int, group: int, first: int, count: int, rows: Pointer, columns: Pointer
) -> None:
    """Copy the lanes' rows to `rows`, and their transpose to the panel `columns`."""
    width = heads[3]
    for lane in range(count):
        copy(_lane_row(heads, token, head, group, first + lane), rows + lane * width, width, False)
    if count % LANES:
        clear(columns, width * PANEL)
    transpose(rows, width, columns, PANEL, count, width, False)


@routine
def _capped(products: Vector, scaling: Scaling) -> Vector:
    factor, cap = scaling
    return tanh(products * (factor / cap)) * cap if cap > 0 else products * factor


@routine
def _if_visible(key: int, positions: Vector, window: int, then: Vector, otherwise: float) -> Vector:
    return if_less(positions, key, otherwise, if_less(positions, key + window, then, otherwise))


@routine
def _attend_part(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    normalisers: Heads,
    spans: Indices,
    paths: Indices,
    shape: Shape,
    scaling: Scaling,
    part: int,
    parts: int,
) -> None:
    key_heads, group, window = shape
    width = max(q[3], v[3])
    owner, queries = scratch(PANEL * (2 * width + _KEYS + 3) + width * max(_KEYS, PANEL))
    sums = queries + PANEL * width
    scores = sums + PANEL * width
    positions = scores + PANEL * _KEYS
    peaks = positions + PANEL
    totals = peaks + PANEL
    rows = totals + PANEL
    task = 0
    for span in range(len(spans)):
        token, tokens, path, position = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        for first in range(0, tokens * group, PANEL):
            lanes = min(PANEL, tokens * group - first)
            lowest = max(0, position + first // group - window + 1)
            end = position + (first + lanes - 1) // group + 1
            for head in range(key_heads):
                task += 1
                if task % parts != part:
                    continue
                _gather_lanes(q, token, head, group, first, lanes, rows, queries)
                clear(sums, PANEL * v[3])
                for lane in range(PANEL):
                    positions[lane], peaks[lane], totals[lane] = (
                        position + (first + lane) // group,
                        _LOWEST,
                        0,
                    )
                for tile in range(lowest // _KEYS * _KEYS, end, _KEYS):
                    start = max(tile, lowest)
                    keys = min(tile + _KEYS, end) - start
                    _gather_keys(k, head, paths, path + start, keys, rows)
                    for top in range(0, keys, TILE_ROWS):
                        # Decoding waits on memory, so the values and the next keys are fetched meanwhile.
                        height = min(TILE_ROWS, keys - top)
                        for key in range(start + top, start + top + height):
                            fetch(_row(v, paths[path + key], head), v[3])
                            fetch(_row(k, paths[path + min(key + _KEYS, end - 1)], head), k[3])
                        left, target = rows + top * k[3], scores + top * PANEL
                        multiply(left, k[3], queries, target, PANEL, height, lanes, k[3], False)
                    for lane in range(0, lanes, LANES):
                        here, peak = load(positions + lane), load(peaks + lane)
                        for key in range(keys):
                            place = scores + (key * PANEL + lane)
                            score = _capped(load(place), scaling)
                            score = _if_visible(start + key, here, window, score, -np.inf)
                            store(place, score)
                            peak = maximum(peak, score)
                        decay = exp(load(peaks + lane) - peak)
                        total = splat(0.0)
                        for key in range(keys):
                            place = scores + (key * PANEL + lane)
                            weight = exp(load(place) - peak)
                            store(place, weight)
                            total = total + weight
                        store(peaks + lane, peak)
                        store(totals + lane, fma(load(totals + lane), decay, total))
                        for column in range(v[3]):
                            place = sums + (column * PANEL + lane)
                            store(place, load(place) * decay)
                    _gather_keys(v, head, paths, path + start, keys, rows)
                    multiply_transposed(rows, v[3], scores, sums, PANEL, v[3], lanes, keys, True)
                for lane in range(0, lanes, LANES):
                    inverse = 1.0 / load(totals + lane)
                    for column in range(v[3]):
                        place = sums + (column * PANEL + lane)
                        store(place, load(place) * inverse)
                transpose(sums, PANEL, rows, v[3], v[3], lanes, False)
                for lane in range(lanes):
                    copy(rows + lane * v[3], _lane_row(out, token, head, group, first + lane), v[3], False)
                    normaliser = _lane_row(normalisers, token, head, group, first + lane)
                    normaliser[0], normaliser[1] = peaks[lane], totals[lane]
    release(owner)


@kernel
def _attend(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    normalisers: Heads,
    spans: Indices,
    paths: Indices,
    shape: Shape,
    scaling: Scaling,
    parts: int,
) -> None:
    for part in prange(parts):
        _attend_part(q, k, v, out, normalisers, spans, paths, shape, scaling, part, parts)


@routine
def _add_to_keys(
    weights: Pointer,
    rows: Pointer,
    lanes: int,
    target: Heads,
    head: int,
    paths: Indices,
    first: int,
    keys: int,
    spare: Pointer,
) -> None:
    """Add weights (keys x lanes) @ rows (lanes x width) to the keys' rows of `target`."""
    width = target[3]
    panel, result = spare, spare + PANEL * PANEL
    for left in range(0, width, PANEL):
        columns = min(PANEL, width - left)
        if columns % LANES:
            clear(panel, PANEL * PANEL)
        for lane in range(lanes):
            copy(rows + (lane * width + left), panel + lane * PANEL, columns, False)
        multiply(weights, PANEL, panel, result, PANEL, keys, columns, lanes, False)
        for key in range(keys):
            copy(result + key * PANEL, _row(target, paths[first + key], head) + left, columns, True)


@routine
def _differentiate_part(
    inputs: tuple[Heads, Heads, Heads, Heads, Heads],
    gradients: tuple[Heads, Heads, Heads, Heads],
    spans: Indices,
    paths: Indices,
    shape: Shape,
    scaling: Scaling,
    head: int,
    part: int,
    parts: int,
) -> None:
    q, k, v, out, normalisers = inputs
    d_out, d_q, d_k, d_v = gradients
    _, group, window = shape
    factor, cap = scaling
    width = max(q[3], v[3])
    owner, queries = scratch(PANEL * (5 * width + 3 * _KEYS + PANEL + 4) + width * max(_KEYS, PANEL))
    upstream, d_queries = queries + PANEL * width, queries + 2 * PANEL * width
    query_rows, upstream_rows = queries + 3 * PANEL * width, queries + 4 * PANEL * width
    weights = queries + 5 * PANEL * width
    d_scores, spare = weights + PANEL * _KEYS, weights + 2 * PANEL * _KEYS
    positions = spare + PANEL * (PANEL + _KEYS)
    peaks, inverses, means, rows = (
        positions + PANEL,
        positions + 2 * PANEL,
        positions + 3 * PANEL,
        positions + 4 * PANEL,
    )
    task = 0
    for span in range(len(spans)):
        token, tokens, path, position = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        for first in range(0, tokens * group, PANEL):
            task += 1
            if task % parts != part:
                continue
            lanes = min(PANEL, tokens * group - first)
            end = position + (first + lanes - 1) // group + 1
            _gather_lanes(q, token, head, group, first, lanes, query_rows, queries)
            _gather_lanes(out, token, head, group, first, lanes, rows, d_queries)
            _gather_lanes(d_out, token, head, group, first, lanes, upstream_rows, upstream)
            clear(positions, 4 * PANEL)
            for lane in range(lanes):
                normaliser = _lane_row(normalisers, token, head, group, first + lane)
                positions[lane] = position + (first + lane) // group
                peaks[lane], inverses[lane] = normaliser[0], 1.0 / normaliser[1]
            for lane in range(0, lanes, LANES):
                mean = splat(0.0)
                for column in range(v[3]):
                    offset = column * PANEL + lane
                    mean = fma(load(d_queries + offset), load(upstream + offset), mean)
                store(means + lane, mean)
            clear(d_queries, PANEL * width)
            for start in range(max(0, position + first // group - window + 1), end, _KEYS):
                keys = min(_KEYS, end - start)
                _gather_keys(v, head, paths, path + start, keys, rows)
                multiply(rows, v[3], upstream, d_scores, PANEL, keys, lanes, v[3], False)
                _gather_keys(k, head, paths, path + start, keys, rows)
                multiply(rows, k[3], queries, weights, PANEL, keys, lanes, k[3], False)
                for lane in range(0, lanes, LANES):
                    here, peak = load(positions + lane), load(peaks + lane)
                    inverse, mean = load(inverses + lane), load(means + lane)
                    for key in range(keys):
                        offset = key * PANEL + lane
                        score = _capped(load(weights + offset), scaling)
                        weight = _if_visible(start + key, here, window, exp(score - peak) * inverse, 0.0)
                        slope = weight * (load(d_scores + offset) - mean) * factor
                        if cap > 0:
                            slope = slope * (1.0 - score * score * (1.0 / (cap * cap)))
                        store(weights + offset, weight)
                        store(d_scores + offset, slope)
                multiply_transposed(rows, k[3], d_scores, d_queries, PANEL, k[3], lanes, keys, True)
                _add_to_keys(d_scores, query_rows, lanes, d_k, head, paths, path + start, keys, spare)
                _add_to_keys(weights, upstream_rows, lanes, d_v, head, paths, path + start, keys, spare)
            transpose(d_queries, PANEL, rows, q[3], q[3], lanes, False)
            for lane in range(lanes):
                copy(rows + lane * q[3], _lane_row(d_q, token, head, group, first + lane), q[3], False)
    release(owner)


@routine
def _nth_copy(heads: Heads, index: int, tokens: int) -> Heads:
    return heads[0] + 4 * index * tokens * heads[1], heads[1], heads[2], heads[3]


@kernel
def _differentiate(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    normalisers: Heads,
    d_out: Heads,
    d_q: Heads,
    d_k: Heads,
    d_v: Heads,
    spans: Indices,
    paths: Indices,
    shape: Shape,
    scaling: Scaling,
    slots: int,
    copies: int,
) -> None:
    for task in prange(shape[0] * copies):
        head, part = task // copies, task % copies
        gradients = d_out, d_q, _nth_copy(d_k, part, slots), _nth_copy(d_v, part, slots)
        inputs = q, k, v, out, normalisers
        _differentiate_part(inputs, gradients, spans, paths, shape, scaling, head, part, copies)


def _heads(tensor: Tensor) -> Heads:
    token, head, step = tensor.stride()
    if tensor.dtype != torch.float32 or step != 1:
        raise ValueError("attention needs fp32 tensors whose last dimension is contiguous")
    return tensor.data_ptr(), token, head, tensor.shape[2]


def _forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, shape: Shape, scaling: Scaling
) -> tuple[Tensor, Tensor]:
    out, normalisers = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(*q.shape[:2], 2)
    tensors = _heads(q), _heads(k), _heads(v), _heads(out), _heads(normalisers)
    _attend(*tensors, spans.table, spans.paths, shape, scaling, threads_for(len(spans.paths) * q.numel()))
    return out, normalisers


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, shape: Shape, scaling: Scaling
    ) -> Tensor:
        out, normalisers = _forward(q, k, v, spans, shape, scaling)
        ctx.save_for_backward(q, k, v, out, normalisers)
        ctx.settings = spans, shape, scaling
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, normalisers = ctx.saved_tensors
        spans, shape, scaling = ctx.settings
        threads = threads_for(len(spans.paths) * q.numel())
        # Threads that share a key head each add into a copy of their own.
        copies = threads // math.gcd(threads, shape[0])
        d_q, d_k, d_v = q.new_empty(q.shape), k.new_zeros(copies, *k.shape), v.new_zeros(copies, *v.shape)
        tensors = q, k, v, out, normalisers, gradient.contiguous(), d_q, d_k[0], d_v[0]
        arguments: list[Any] = [
            *map(_heads, tensors),
            spans.table,
            spans.paths,
            shape,
            scaling,
            len(k),
            copies,
        ]
        _differentiate(*arguments)
        return d_q, d_k.sum(0), d_v.sum(0), None, None, None


def attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float, window: int | None, cap: float | None
) -> Tensor:
    """The twin of `groupwise.model.plain_attention.attention`."""
    shape = k.shape[1], q.shape[1] // k.shape[1], min(window or _NO_WINDOW, _NO_WINDOW)
    scaling = float(scale), float(cap or 0)
    if not torch.is_grad_enabled():
        return _forward(q, k, v, spans, shape, scaling)[0]
    result: Tensor = _Attention.apply(q, k, v, spans, shape, scaling)  # type: ignore[no-untyped-call]
    return result

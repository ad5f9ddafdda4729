"""The forward pass of attention, over the pages of the KV cache and over the tree alike.

A program's lanes are a span's tokens times the query heads that share one key head. It walks the path's keys
in tiles cut at fixed positions, and a key that a lane does not see adds an exact zero. A token therefore gets
the same bits alone, while decoding, as in the middle of a tree. An inexact run may split a path between
programs instead, so that a few long replies still fill the card.
"""

import triton.language as tl

from groupwise.model.kernels.cuda.launch import Block, Number, Pointer, kernel, tanh

LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)
_LEAST_SPLIT_TILES = tl.constexpr(2)


@kernel()
def load_rows(
    values: Pointer, offsets: Block, inside: Block, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Block:
    """The heads that start at these offsets, padded with zeros to BLOCK values."""
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(values + offsets[:, None] + column, inside[:, None] & (column < WIDTH), 0.0)


@kernel()
def store_rows(
    values: Pointer, offsets: Block, inside: Block, rows: Block, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    places = values + offsets[:, None] + column
    tl.store(places, rows.to(values.dtype.element_ty), inside[:, None] & (column < WIDTH))


@kernel()
def scores_of(a: Block, b: Block, scale: Number, cap: Number, CAPPED: tl.constexpr) -> Block:
    """The scaled and soft-capped products of a's rows with b's, in units of ln 2."""
    products = tl.dot(a, tl.trans(b), input_precision="ieee")
    return tanh(products * (scale / cap)) * (cap * LOG2_E) if CAPPED else products * (scale * LOG2_E)


@kernel()
def span_lanes(
    table: Pointer,
    blocks: Number,
    window: Number,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[Block, Block, Block, Block, Number, Number, Number]:
    """This program's lanes: their tokens, query heads and positions, and which of them exist.

    Then where its path starts, and the positions that it walks from and to. Without lanes, it walks none.
    """
    span, first = table + tl.program_id(0) // blocks * 4, tl.program_id(0) % blocks * LANES
    tokens, position = tl.load(span + 1).to(tl.int32), tl.load(span + 3).to(tl.int32)
    lane = first + tl.arange(0, LANES)
    step, head = lane // GROUP, tl.program_id(1).to(tl.int64) * GROUP + lane % GROUP
    lowest = tl.maximum(0, position + first // GROUP - window + 1) // KEYS * KEYS
    end = tl.where(first < tokens * GROUP, position + tl.minimum(tokens, (first + LANES - 1) // GROUP + 1), 0)
    return tl.load(span) + step, head, position + step, step < tokens, tl.load(span + 2), lowest, end


@kernel("blocks", "page_bits", "window")
def attend(
    q: Pointer,
    q_token: Number,
    q_head: Number,
    k: Pointer,
    k_slot: Number,
    k_head: Number,
    v: Pointer,
    v_slot: Number,
    v_head: Number,
    out: Pointer,
    normalisers: Pointer,
    sinks: Pointer,
    table: Pointer,
    paths: Pointer,
    blocks: Number,
    page_bits: Number,
    window: Number,
    scale: Number,
    cap: Number,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_WIDTH: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_WIDTH: tl.constexpr,
    V_BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Compute attention into `out`, with an online softmax.

    The grid is (spans x blocks of lanes, key heads, splits). Each split of a path has a result of its own,
    and `normalisers` gets the log2 of its sum.
    """
    token, head, here, exists, path, lowest, end = span_lanes(table, blocks, window, GROUP, LANES, KEYS)
    if SPLITS > 1:
        length = tl.maximum(_LEAST_SPLIT_TILES, tl.cdiv(end - lowest, KEYS * SPLITS)) * KEYS
        lowest += tl.program_id(2) * length
        end = tl.minimum(end, lowest + length)
    queries = load_rows(q, token * q_token + head * q_head, exists, K_WIDTH, K_BLOCK)
    k += tl.program_id(1).to(tl.int64) * k_head
    v += tl.program_id(1).to(tl.int64) * v_head
    peak, mass = tl.full((LANES,), _LOWEST, tl.float32), tl.zeros((LANES,), tl.float32)
    if sinks is not None:  # each split takes its share, so that the sink counts once
        peak, mass = tl.load(sinks + head).to(tl.float32) * LOG2_E, mass + 1.0 / SPLITS
    sums = tl.zeros((LANES, V_BLOCK), tl.float32)
    for start in range(lowest, end, KEYS):
        position = start + tl.arange(0, KEYS)
        page = tl.load(paths + path + (position >> page_bits), position < end, 0).to(tl.int64)
        slot = (page << page_bits) + (position - (position >> page_bits << page_bits))
        keys = load_rows(k, slot * k_slot, position < end, K_WIDTH, K_BLOCK)
        distance = here[:, None] - position[None, :]
        scores = scores_of(queries, keys, scale, cap, CAPPED)
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        mass, peak = mass * decay + tl.sum(weights, 1), higher
        values = load_rows(v, slot * v_slot, position < end, V_WIDTH, V_BLOCK)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")
    row, mass = (token * HEADS + head) * SPLITS + tl.program_id(2), tl.where(mass == 0, 1.0, mass)
    store_rows(out, row * V_WIDTH, exists, sums / mass[:, None], V_WIDTH, V_BLOCK)
    tl.store(normalisers + row, peak + tl.log2(mass), exists)


@kernel()
def join_splits(
    parts: Pointer,
    normalisers: Pointer,
    out: Pointer,
    V_WIDTH: tl.constexpr,
    V_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Weigh the results of a path's splits by their sums. The grid is (tokens x heads)."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, V_BLOCK)
    split = row * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(normalisers + split)
    weights = tl.exp2(logs - tl.max(logs, 0))
    results = load_rows(parts, split * V_WIDTH, split >= 0, V_WIDTH, V_BLOCK)
    joined = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * V_WIDTH + column, joined.to(out.dtype.element_ty), column < V_WIDTH)

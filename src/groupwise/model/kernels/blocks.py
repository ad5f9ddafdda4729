"""Operations on small blocks of a matrix, from which the product and attention are built."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from groupwise.model.kernels import simd
from groupwise.model.kernels.jit import routine
from groupwise.model.kernels.simd import INT32, INT64, LANES, POINTER, Pointer, intrinsic

# A tile of the result lives in registers, with room left for one row of b and one value of a.
TILE_ROWS, TILE_VECTORS = (8, 3) if simd.REGISTERS == 32 else (6, 2)
PANEL = TILE_VECTORS * LANES


@intrinsic
def _scratch_start(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, INT64)
        aligned = builder.and_(builder.add(address, INT64(63)), INT64(-64))
        return builder.inttoptr(aligned, simd.FLOAT.as_pointer())

    return POINTER(array), generate


@routine
def scratch(floats: int) -> tuple[Any, Pointer]:
    """Memory aligned to a cache line, and its owner, which must be passed to `release` after the last use."""
    owner = np.empty(floats + 16, np.float32)
    return owner, _scratch_start(owner)


@intrinsic
def release(_: Any, owner: Any) -> Any:
    """Numba frees an array after its last mention, and does not know of pointers into it."""
    return types.void(owner), lambda *_: None


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), INT32(0), INT32(2), INT32(1)])


def _tile(vectors: int) -> Any:
    """The instructions for one tile, `vectors` wide. See `multiply` for the arguments."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        a, a_row, a_step, b, c, c_row, rows, depth, add = values

        def at(pointer: Any, count: Any, stride: Any, more: int = 0) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(count, stride), INT64(more))])

        exists = [builder.icmp_signed("<", INT64(row), rows) for row in range(TILE_ROWS)]
        # Rows past the edge repeat row 0 and are not stored, so that edges need no code of their own.
        starts = [builder.select(exists[row], at(a, INT64(row), a_row), a) for row in range(TILE_ROWS)]
        zero = simd.FLOATS([0.0] * LANES)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in starts]
        next_tile = at(a, INT64(TILE_ROWS), a_row)
        with cgutils.for_range(builder, depth) as loop:
            step = loop.index
            # Decoding reads each weight once, straight from memory: fetch the next tile's rows meanwhile.
            ahead = at(next_tile, builder.and_(step, INT64(7)), a_row)
            _emit_prefetch(builder, at(ahead, step, a_step))
            right = [simd.emit_load(builder, at(b, step, INT64(PANEL), v * LANES)) for v in range(vectors)]
            for start, row_sums in zip(starts, sums, strict=True):
                left = simd.emit_splat(builder, builder.load(at(start, step, a_step)))
                for factor, total in zip(right, row_sums, strict=True):
                    builder.store(simd.emit_fma(builder, left, factor, builder.load(total)), total)
        for row, row_sums in enumerate(sums):
            with builder.if_then(exists[row], likely=True):
                targets = [at(c, INT64(row), c_row, v * LANES) for v in range(vectors)]
                with builder.if_then(add):
                    for target, total in zip(targets, row_sums, strict=True):
                        builder.store(
                            builder.fadd(simd.emit_load(builder, target), builder.load(total)), total
                        )
                for target, total in zip(targets, row_sums, strict=True):
                    simd.emit_store(builder, target, builder.load(total))

    @intrinsic
    def tile(
        _: Any, a: Any, a_row: Any, a_step: Any, b: Any, c: Any, c_row: Any, rows: Any, depth: Any, add: Any
    ) -> Any:
        size = types.int64
        return types.void(POINTER, size, size, POINTER, POINTER, size, size, size, types.boolean), generate

    return tile


_narrow_tile, _middle_tile, _wide_tile = _tile(1), _tile(2), _tile(TILE_VECTORS)


@routine
def multiply(
    a: Pointer,
    a_row: int,
    a_step: int,
    b: Pointer,
    c: Pointer,
    c_row: int,
    rows: int,
    columns: int,
    depth: int,
    add: bool,
) -> None:
    """c = a @ b, or c += a @ b. `b` is depth x PANEL, and `columns` is rounded up to whole vectors.

    Each element is one chain of multiply-adds along the depth, so no other row or column can change it.
    """
    for row in range(0, rows, TILE_ROWS):
        left, target = a + row * a_row, c + row * c_row
        if columns <= LANES:
            _narrow_tile(left, a_row, a_step, b, target, c_row, rows - row, depth, add)
        elif TILE_VECTORS > 2 and columns <= 2 * LANES:
            _middle_tile(left, a_row, a_step, b, target, c_row, rows - row, depth, add)
        else:
            _wide_tile(left, a_row, a_step, b, target, c_row, rows - row, depth, add)


@intrinsic
def _transpose_square(_: Any, source: Any, source_row: Any, target: Any, target_row: Any, add: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        source, source_row, target, target_row, add = values
        half = LANES // 2
        rows = [
            simd.emit_load(builder, builder.gep(source, [builder.mul(INT64(row), source_row)]))
            for row in range(LANES)
        ]
        zips = [simd.INTS([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            rows = [
                builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in zips
            ]
        targets = [builder.gep(target, [builder.mul(INT64(row), target_row)]) for row in range(LANES)]
        with builder.if_else(add) as (adding, replacing):
            with adding:
                for place, row in zip(targets, rows, strict=True):
                    simd.emit_store(builder, place, builder.fadd(simd.emit_load(builder, place), row))
            with replacing:
                for place, row in zip(targets, rows, strict=True):
                    simd.emit_store(builder, place, row)

    return types.void(POINTER, types.int64, POINTER, types.int64, types.boolean), generate


@routine
def transpose(
    source: Pointer, source_row: int, target: Pointer, target_row: int, rows: int, columns: int, add: bool
) -> None:
    """Write, or add, the transpose of a rows x columns block."""
    for top in range(0, rows, LANES):
        for left in range(0, columns, LANES):
            square, mirrored = source + (top * source_row + left), target + (left * target_row + top)
            if top + LANES <= rows and left + LANES <= columns:
                _transpose_square(square, source_row, mirrored, target_row, add)
                continue
            for row in range(min(LANES, rows - top)):
                for column in range(min(LANES, columns - left)):
                    value, place = square[row * source_row + column], column * target_row + row
                    mirrored[place] = mirrored[place] + value if add else value


@routine
def copy(source: Pointer, target: Pointer, count: int, add: bool) -> None:
    """Write, or add, `count` floats."""
    for start in range(0, count, LANES):
        values = simd.load_some(source + start, count - start, 0.0)
        if add:
            values = simd.load_some(target + start, count - start, 0.0) + values
        simd.store_some(target + start, count - start, values)


@routine
def clear(target: Pointer, count: int) -> None:
    for index in range(count):
        target[index] = 0.0

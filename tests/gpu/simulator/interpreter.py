"""Triton's interpreter, made to compute as a GPU does.

As it comes, it does bf16 arithmetic on the raw bits, truncates where a GPU rounds to even, and multiplies
tiles through BLAS, whose bits depend on a row's place in the tile.
"""

from contextlib import contextmanager

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder as Builder
from triton.runtime.interpreter import TensorHandle

from tests.gpu.simulator.shortcuts import take_shortcuts

_cast, _binary, _unary, _patch_tensor = (
    Builder.cast_impl,
    Builder.binary_op,
    Builder.unary_op,
    interpreter._patch_lang_tensor,
)


def _is_bf16(handle):
    return handle.dtype.scalar.name == "bf16"


def _widen(handle):
    if not _is_bf16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round(handle):
    bits = handle.data.astype(np.float32).view(np.uint32)
    rounded = np.where(np.isnan(handle.data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def cast_impl(self, handle, kind):
    return _round(_widen(handle)) if kind.scalar == tl.bfloat16 else _cast(self, _widen(handle), kind)


def binary_op(self, a, b, operation):
    result = _binary(self, _widen(a), _widen(b), operation)
    return _round(result) if _is_bf16(a) and result.data.dtype != bool else result


def unary_op(self, handle, operation):
    result = _unary(self, _widen(handle), operation)
    return _round(result) if _is_bf16(handle) else result


def create_dot(self, a, b, sums, *_):
    a, b = (np.ascontiguousarray(_widen(handle).data, sums.data.dtype) for handle in (a, b))
    return TensorHandle(np.einsum("...mk,...kn->...mn", a, b) + sums.data, sums.dtype.scalar)


def patch_tensor(tensor, *others):
    """NumPy 2.4 no longer takes an array of one element for a loop's bound."""
    _patch_tensor(tensor, *others)
    tensor.__index__ = lambda self: int(self.handle.data.item())


Builder.cast_impl, Builder.binary_op, Builder.unary_op = cast_impl, binary_op, unary_op
Builder.create_dot, interpreter._patch_lang_tensor = create_dot, patch_tensor
Builder.get_bf16 = lambda _, value: _round(TensorHandle(np.array([value], np.float32), tl.float32))
take_shortcuts()


@contextmanager
def watching_memory(watch):
    """`watch(addresses, kind)` hears of every load and store: where, and of which type."""
    stock = Builder.create_masked_load, Builder.create_masked_store

    def tell(pointers, mask):
        watch(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)], pointers.get_element_ty())

    def load(self, pointers, mask, *others):
        tell(pointers, mask)
        return stock[0](self, pointers, mask, *others)

    def store(self, pointers, values, mask, *others):
        tell(pointers, mask)
        return stock[1](self, pointers, values, mask, *others)

    Builder.create_masked_load, Builder.create_masked_store = load, store
    try:
        yield
    finally:
        Builder.create_masked_load, Builder.create_masked_store = stock

"""Activations of the form x * sigmoid(a x + b x^3), which covers SiLU and the tanh form of GELU."""

import math
from typing import Any

import torch
from numba import prange
from torch import Tensor

from groupwise.model.kernels.functions import sigmoid
from groupwise.model.kernels.jit import kernel, share, threads_for
from groupwise.model.kernels.simd import LANES, floats_at, fma, load_some, store_some

Cubic = tuple[float, float]
SILU: Cubic = (1.0, 0.0)
TANH_GELU: Cubic = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@kernel
def _activate(inputs: int, upstream: int, out: int, count: int, a: float, b: float, parts: int) -> None:
    """The activation or, given the address of an upstream gradient, the gradient of its input."""
    for part in prange(parts):
        start, end = share(count, part, parts, LANES)
        for index in range(start, end, LANES):
            x = load_some(floats_at(inputs) + index, end - index, 0.0)
            gate = sigmoid(x * fma(x * x, b, a))
            if upstream:
                slope = fma(x * gate * (1.0 - gate), fma(x * x, 3 * b, a), gate)
                result = slope * load_some(floats_at(upstream) + index, end - index, 0.0)
            else:
                result = x * gate
            store_some(floats_at(out) + index, end - index, result)


def _run(inputs: Tensor, cubic: Cubic, upstream: Tensor | None = None) -> Tensor:
    out, count = torch.empty_like(inputs), inputs.numel()
    address = 0 if upstream is None else upstream.data_ptr()
    _activate(inputs.data_ptr(), address, out.data_ptr(), count, *cubic, threads_for(20 * count))
    return out


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cubic: Cubic) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.cubic = cubic
        return _run(inputs, cubic)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _run(ctx.saved_tensors[0], ctx.cubic, gradient.contiguous()), None


def activation(inputs: Tensor, cubic: Cubic) -> Tensor:
    apply = _Activation.apply if torch.is_grad_enabled() else _run
    result: Tensor = apply(inputs.float().contiguous(), cubic)
    return result

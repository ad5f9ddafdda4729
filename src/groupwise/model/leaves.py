"""Swapping a stock model's leaf operations for kernels.

Only `forward` is replaced, on the instance, so parameters and `state_dict` keys stay as they are. Norms and
activations are recognised by what they compute, which needs no list of architectures.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from groupwise.model.kernels.activation import SILU, TANH_GELU, activation
from groupwise.model.kernels.norm import rms_norm
from groupwise.model.kernels.product import linear
from groupwise.model.loading import context_tokens

Forward = Callable[..., Any]

# Look-ups, copies and comparisons give the same bits however they are batched.
_EXACT_ALREADY = (nn.Embedding, nn.Dropout, nn.Identity, nn.ReLU, nn.ParameterDict, nn.ModuleDict)
_ROTARY_BLOCK = 64


def _linear(module: Any, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)


def _transposed_linear(module: Any, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight.T, module.bias)


def _norm(module: Any, epsilon: float, offset: float, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, module.weight, epsilon, offset)


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _RotaryTable:
    """The stock cosines and sines, always computed in the same blocks of positions, then looked up."""

    def __init__(self, stock: Forward, limit: int | None) -> None:
        self._stock = stock
        # A block that reached past the context could switch the stock module to other frequencies.
        self._last = limit - 1 if limit else sys.maxsize
        self._tables: dict[tuple[Any, ...], list[Tensor]] = {}

    def __call__(self, hidden: Tensor, position_ids: Tensor, *kind: Any, **named: Any) -> tuple[Tensor, ...]:
        key = (*kind, *named.values())
        tables = self._tables.get(key, [])
        known, needed = len(tables[0]) if tables else 0, int(position_ids.max()) + 1
        if needed > known:
            with _one_thread():
                steps = torch.arange(_ROTARY_BLOCK)[None]
                blocks = [
                    self._stock(hidden, (start + steps).clamp(max=self._last), *kind, **named)
                    for start in range(known, needed, _ROTARY_BLOCK)
                ]
            added = [torch.cat(parts, dim=1)[0] for parts in zip(*blocks, strict=True)]
            tables = [torch.cat(pair) for pair in zip(tables, added, strict=True)] if tables else added
            self._tables[key] = tables
        return tuple(table[position_ids] for table in tables)


def _first_alike(module: nn.Module, width: int, candidates: list[Forward]) -> Forward | None:
    probe = torch.linspace(-6, 7, 2 * width).view(2, width) * torch.tensor([[1.0], [1e-3]])
    try:
        expected = module(probe)
    except (TypeError, RuntimeError):  # it takes other arguments, so it is some other operation
        return None
    return next(
        (forward for forward in candidates if torch.allclose(forward(probe), expected, 1e-5, 1e-6)), None
    )


def _replacement(module: Any, limit: int | None) -> Forward | None:
    kind = type(module).__name__
    if type(module) is nn.Linear:
        return partial(_linear, module)
    if kind == "Conv1D":
        return partial(_transposed_linear, module)
    if kind.endswith("RotaryEmbedding") and not hasattr(module, "mrope_section"):
        return _RotaryTable(module.forward, limit)
    if kind.endswith("RMSNorm") and getattr(getattr(module, "weight", None), "ndim", 0) == 1:
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None) or 0.0
        norms: list[Forward] = [partial(_norm, module, epsilon, offset) for offset in (0.0, 1.0)]
        return _first_alike(module, len(module.weight), norms)
    if any(name in kind.lower() for name in ("silu", "gelu")):
        return _first_alike(module, 32, [partial(activation, cubic=cubic) for cubic in (SILU, TANH_GELU)])
    return None


@torch.no_grad()
def swap_leaves(model: nn.Module) -> list[str]:
    """Swap what can be swapped. Returns the classes of the modules whose bits may depend on the batch."""
    inexact, limit = set(), context_tokens(model.config)
    for module in model.modules():
        is_leaf = next(module.children(), None) is None
        if is_leaf and (forward := _replacement(module, limit)):
            module.forward = forward
        elif (is_leaf or list(module.parameters(recurse=False))) and not isinstance(module, _EXACT_ALREADY):
            inexact.add(type(module).__name__)
    return sorted(inexact)


def restore_leaves(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("forward", None)

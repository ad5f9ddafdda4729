"""Choosing a backend, and checking it against the untouched model before anything is trained.

Sampler and learner share one forward pass, so an error in it would show no gap between them. Only the stock
model's own logits can reveal it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupwise.errors import UsageError, first_line
from groupwise.model.backend import Backend, Scored
from groupwise.model.device import Device
from groupwise.model.flex_attention import use_flex_attention
from groupwise.model.head import Head, measure_transform
from groupwise.model.operators import PLAIN, compiled_operators
from groupwise.model.row_backend import RowBackend
from groupwise.model.tree import Indices
from groupwise.model.tree_backend import TreeBackend

_TOLERANCE = 2e-3  # nats; fp32 rounding in a deep model stays far below it
_DECODED = 2


class _MismatchError(Exception):
    pass


@dataclass(frozen=True)
class Startup:
    backend: Backend
    error: float  # the largest difference from the stock model's log-probabilities
    why_rows: str | None = None
    why_inexact: str | None = None


@dataclass(frozen=True)
class _Probe:
    sequences: list[Indices]
    expected: list[Tensor]  # for each, the stock log-probabilities of all tokens at all positions

    def measure(self, backend: Backend) -> float:
        """Score, prefill and decode the sequences. Raises if they differ from the stock model's."""
        scored = [Scored(tokens, np.arange(1, len(tokens))) for tokens in self.sequences]
        wanted = [
            table[:-1].gather(1, backend.tensor(tokens[1:, None]))[:, 0]
            for tokens, table in zip(self.sequences, self.expected, strict=True)
        ]
        errors = [backend(scored, 1.0) - torch.cat(wanted)]
        decoder = backend.decoder()
        contexts, hidden = decoder.prefill([tokens[:-_DECODED] for tokens in self.sequences])
        for back in range(_DECODED, -1, -1):
            rows = torch.stack([table[-1 - back] for table in self.expected])
            errors.append(backend.head.distribution(hidden, 1.0)[0] - rows)
            if back:
                contexts, hidden = decoder.decode(contexts, [tokens[-back] for tokens in self.sequences])
        error = float(torch.cat([part.flatten() for part in errors]).abs().max())
        if not error <= _TOLERANCE:
            raise _MismatchError(f"log-probabilities differ from the stock model's by up to {error:.2g}")
        return error


def _make_probe(model: Any, text: Sequence[int], device: Device) -> _Probe:
    """Sequences of unequal length that share a prefix and then branch."""
    tokens = np.resize(np.asarray(text, dtype=np.int64), 24)
    sequences = [tokens[:16], np.r_[tokens[:5], tokens[:17:-1]], tokens[16:22]]
    logits = [model(input_ids=torch.from_numpy(row)[None].to(device.place)).logits[0] for row in sequences]
    if not all(row.isfinite().all() for row in logits):
        raise UsageError("The model's logits are not finite. Its weights may be damaged.")
    return _Probe(sequences, [row.float().log_softmax(-1) for row in logits])


def token_bytes(config: Any, device: Device) -> int:
    """What a token takes in a KV cache. Too high for hybrid models, which is the safe side."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size: int = 2 * config.num_hidden_layers * key_heads * width * device.dtype.itemsize
    return size


def _use_kernels(plain: Startup, probe: _Probe) -> Startup:
    """Move a working backend to the CPU kernels, or leave it as it is if they fail."""
    backend, head = plain.backend, plain.backend.head
    try:
        from groupwise.model import leaves

        try:
            left = leaves.swap_leaves(backend.model, trees=isinstance(backend, TreeBackend))
            backend.head = replace(head, operators=compiled_operators())
            error = probe.measure(backend)
        except Exception:
            leaves.restore_leaves(backend.model)
            backend.head = head
            raise
    except Exception as failure:  # whatever stops Numba on this platform, plain PyTorch still works
        return replace(plain, why_inexact=f"the CPU kernels cannot be used ({first_line(failure)})")
    if plain.why_rows:
        return replace(plain, error=error, why_inexact="the model runs on padded rows")
    return replace(
        plain, error=error, why_inexact=f"no exact kernel covers {', '.join(left)}" if left else None
    )


def _start_rows(rows: RowBackend, probe: _Probe) -> float:
    with suppress(_MismatchError):
        return probe.measure(rows)
    rows.pads_prompts = False
    return probe.measure(rows)


@torch.no_grad()
def start_backend(model: Any, device: Device, text: Sequence[int]) -> Startup:
    """The best backend that reproduces the model, which is in fp32. `text` is any token ids.

    A model that is too large for the device is checked on the CPU, and moves there as it is sharded.
    """
    config, layer = model.config.get_text_config(), model.get_output_embeddings()
    if not isinstance(layer, torch.nn.Linear):
        raise UsageError(f"{type(model).__name__} has no linear output head, so it cannot be trained here.")
    # Only the eager attention applies a soft cap.
    stock = "eager" if getattr(config, "attn_logit_softcapping", None) else model.config._attn_implementation
    model.set_attn_implementation(stock)
    # The check runs in fp32, so that rounding cannot hide a fault.
    in_fp32 = Device(layer.weight.device, torch.float32)
    probe = _make_probe(model, text, in_fp32)
    parts = model, Head(layer, *measure_transform(model, layer), PLAIN), in_fp32, token_bytes(config, device)
    try:
        tree = TreeBackend(*parts)
        tree.attach()
        startup = Startup(tree, probe.measure(tree))
    except Exception as reason:  # an architecture that we have never seen may fail in any way
        model.set_attn_implementation(stock)
        rows = RowBackend(*parts)
        try:
            startup = Startup(rows, _start_rows(rows, probe), why_rows=first_line(reason))
        except Exception as failure:
            raise UsageError(
                f"{type(model).__name__} failed the start-up check, so it cannot be trained here: "
                f"{first_line(failure)}"
            ) from failure
    if device.place.type == "cpu" and device.dtype == torch.float32:
        startup = _use_kernels(startup, probe)
    else:
        startup = replace(startup, why_inexact="only fp32 on the CPU has exact kernels")
    startup.backend.device = device
    if device.place.type == "cuda" and not startup.why_rows:
        use_flex_attention(startup.backend)
    return startup

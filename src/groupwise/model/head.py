"""The output head, run only where a token is drawn or scored, and never on all positions at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from groupwise.model.nucleus import Nucleus
from groupwise.model.operators import Operators
from groupwise.model.tree import Indices

CHUNK_LOGITS = 1 << 27


def head_inputs(model: nn.Module, head: nn.Module, **inputs: Any) -> tuple[Tensor, Any]:
    """Run the stock model, but take what it hands its head and leave the head nothing to do.

    Returns those hidden states, [rows, tokens, width], and the model's output.
    """
    taken: list[Tensor] = []

    def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        taken.append(arguments[0])
        return arguments[0][:, :0]

    with head.register_forward_pre_hook(take):
        output = model(**inputs)
    return taken[0], output


def measure_transform(model: nn.Module, head: nn.Linear) -> tuple[float, float]:
    """The scale and soft cap (0 for none) that the model applies after its head.

    Families name these settings differently, so they are read off the model's response to known logits.
    """
    small, large = 2.0**-30, 2.0**30

    def replace(_: nn.Module, __: object, logits: Tensor) -> Tensor:
        known = torch.zeros_like(logits)
        known[..., 0], known[..., 1] = small, large
        return known

    with torch.no_grad(), head.register_forward_hook(replace):
        tokens = torch.zeros(1, 1, dtype=torch.long, device=head.weight.device)
        low, high = model(input_ids=tokens, use_cache=False).logits[0, 0, :2].tolist()
    scale = float(f"{low / small:.6g}")
    return scale, 0.0 if math.isclose(high, scale * large, rel_tol=1e-3) else high


@dataclass(frozen=True)
class Draws:
    tokens: list[int]
    logprobs: list[float]
    entropies: list[float]


@dataclass(frozen=True)
class Head:
    layer: nn.Linear
    scale: float
    cap: float
    operators: Operators

    def _chunks(self, count: int, rows: Indices) -> Iterator[tuple[slice, Indices]]:
        """Cut `count` hidden states into chunks; with each come the entries of `rows` that fall in it."""
        size = max(1, CHUNK_LOGITS // self.layer.out_features)
        for start in range(0, count, size):
            yield slice(start, start + size), np.flatnonzero((rows >= start) & (rows < start + size))

    def distribution(self, hidden: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities after temperature, with each row's shift from its logits, and its entropy."""
        logits = self.operators.linear(hidden, self.layer.weight, self.layer.bias).float()
        shifts, entropies = self.operators.log_softmax_(
            logits, self.scale / temperature, self.cap / temperature
        )
        return logits, shifts, entropies

    def draw(
        self,
        hidden: Tensor,
        rows: Indices,
        uniforms: np.ndarray,
        temperature: float,
        nucleus: Nucleus | None = None,
    ) -> Draws:
        """A token for each of `rows`. Temperature 0 takes the best, and the lowest id on a tie."""
        tokens, values = np.empty_like(rows), np.empty((2, len(rows)), dtype=np.float32)
        for chunk, entries in self._chunks(len(hidden), rows):
            logprobs, _, entropies = self.distribution(hidden[chunk], temperature or 1.0)
            local = rows[entries] - chunk.start
            index = torch.from_numpy(local).to(hidden.device)
            if temperature and nucleus:
                pairs = zip(local.tolist(), uniforms[entries].tolist(), strict=True)
                drawn = torch.stack([nucleus.draw(logprobs[row], uniform) for row, uniform in pairs])
            elif temperature:
                drawn = self.operators.draw(logprobs, local, uniforms[entries])
            else:
                drawn = logprobs.argmax(-1)[index]
            tokens[entries] = drawn.cpu().numpy()
            values[:, entries] = torch.stack([logprobs[index, drawn], entropies[index]]).cpu().numpy()
        return Draws(tokens.tolist(), *values.tolist())

    def score(self, hidden: Tensor, rows: Indices, targets: Indices, temperature: float) -> Tensor:
        """The log-probability of each target after its row of `hidden`, with a gradient."""
        used, rows = np.unique(rows, return_inverse=True)
        hidden = hidden.index_select(0, torch.from_numpy(used).to(hidden.device))
        chunks = []
        for chunk, entries in self._chunks(len(used), rows):
            arrays = np.stack([entries, rows[entries] - chunk.start, targets[entries]])
            chunks.append((chunk, torch.from_numpy(arrays).to(hidden.device)))
        inputs = hidden, self.layer.weight, self.layer.bias
        result: Tensor = _Score.apply(*inputs, self, chunks, temperature)  # type: ignore[no-untyped-call]
        return result


class _Score(torch.autograd.Function):
    """Holds one chunk of logits: the last is kept for the backward pass, and the others computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        chunks: list[tuple[slice, Tensor]],
        temperature: float,
    ) -> Tensor:
        result = hidden.new_empty(sum(indices.shape[1] for _, indices in chunks), dtype=torch.float32)
        for chunk, (entries, rows, targets) in chunks:
            ctx.kept = None
            ctx.kept = head.distribution(hidden[chunk], temperature)
            result[entries] = ctx.kept[0][rows, targets]
        device = hidden.device.type
        ctx.autocast = torch.autocast(
            device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        )
        ctx.save_for_backward(hidden, weight)
        ctx.settings = head, chunks, temperature
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), (head, chunks, temperature) = ctx.saved_tensors, ctx.settings
        gradient, cap = gradient * (head.scale / temperature), head.cap / temperature
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = weight.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        for done, (chunk, (entries, rows, targets)) in enumerate(reversed(chunks)):
            with ctx.autocast:
                slopes, shifts, _ = ctx.kept or head.distribution(hidden[chunk], temperature)
                ctx.kept = None
                pulls = gradient[entries]
                factors = torch.zeros_like(shifts).index_add_(0, rows, -pulls)
                if cap:
                    pulls = pulls * (1 - ((slopes[rows, targets] + shifts[rows]) / cap).square())
                head.operators.spread_(slopes, factors, shifts, cap)
                slopes.view(-1).index_add_(0, rows * slopes.shape[1] + targets, pulls)
                head.operators.product(slopes, weight, d_hidden[chunk], False)
                if d_weight is not None:
                    head.operators.product(slopes.T, hidden[chunk], d_weight, done > 0)
                if d_bias is not None:
                    d_bias += slopes.sum(0)
            del slopes
        return d_hidden, d_weight, d_bias, None, None, None

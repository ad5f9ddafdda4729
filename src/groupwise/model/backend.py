"""What the sampler and the learner need of a model: prefill, decode and score."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from groupwise.model.device import Device
from groupwise.model.head import Head
from groupwise.model.tree import Indices

# Bounds the activations of one pass over prompts.
PREFILL_TOKENS = 2048


@dataclass(frozen=True, eq=False)
class Scored:
    """A token sequence, and the positions of the tokens whose log-probability is wanted."""

    tokens: Indices
    positions: Indices

    @property
    def inputs(self) -> Indices:
        """The last scored token is only predicted, and nothing after it matters."""
        return self.tokens[: self.positions[-1]]


class Decoder(Protocol):
    """A KV cache, valid for one version of the weights. A context is its handle on one token sequence.

    Hidden states come back as [contexts, width], for the last token of each context.
    """

    def prefill(self, prompts: Sequence[Indices]) -> tuple[list[Any], Tensor]:
        """A new context for each prompt."""

    def decode(self, contexts: Sequence[Any], tokens: Sequence[int]) -> tuple[list[Any], Tensor]:
        """Extend each context by its token. One named twice forks, and one left out is freed."""

    def clear(self) -> None:
        """Free all contexts, as a `decode` of none would."""

    def keep(self, context: Any) -> Any | None:
        """A handle with `tokens`, which later prompts share until it is dropped. None if they cannot."""

    def drop(self, kept: Any) -> None: ...

    def room_for(self, prompt_tokens: int, reply_tokens: int, replies: int) -> int:
        """The cached tokens that so many replies to one prompt can come to."""


class Backend(nn.Module, ABC):
    """The root module: calling it scores sequences, with backbone and head inside one `forward`."""

    name: ClassVar[str]
    shares_prefixes: ClassVar[bool]

    def __init__(self, model: Any, head: Head, device: Device, token_bytes: int) -> None:
        super().__init__()
        self.model, self.head, self.device = model, head, device
        self.token_bytes = token_bytes  # what a token takes in the KV cache

    @abstractmethod
    def decoder(self) -> Decoder: ...

    @abstractmethod
    def hidden_states(self, sequences: Sequence[Indices]) -> tuple[Tensor, Sequence[Indices]]:
        """Hidden states [rows, width], and for each sequence the rows of its tokens."""

    def forward(self, sequences: Sequence[Scored], temperature: float, recompute: bool = False) -> Tensor:
        """The scored tokens' log-probabilities, end to end. `recompute` trades time for activation memory."""
        with self.device.autocast(), _recomputing(self.model if recompute else nn.Module()):
            hidden, rows = self.hidden_states([sequence.inputs for sequence in sequences])
            before = [own[sequence.positions - 1] for own, sequence in zip(rows, sequences, strict=True)]
            targets = np.concatenate([sequence.tokens[sequence.positions] for sequence in sequences])
            return self.head.score(hidden, np.concatenate(before), targets, temperature)

    @torch.no_grad()
    def logprobs(self, sequences: Sequence[Scored], temperature: float) -> list[float]:
        values: list[float] = self(sequences, temperature).tolist()
        return values

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device.place)


@contextmanager
def _recomputing(model: nn.Module) -> Iterator[None]:
    """Activation checkpointing. The stock switch works only in training mode, which turns dropout on."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward

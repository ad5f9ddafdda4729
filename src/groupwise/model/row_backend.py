"""The backend for models that cannot use the tree: padded rows, on the model's own attention and cache."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupwise.model.backend import PREFILL_TOKENS, Backend
from groupwise.model.head import head_inputs
from groupwise.model.tree import Indices, as_indices

# Prompts of one cohort are padded by at most so many tokens.
_MAX_PADDING = 256


def _pad(sequences: Sequence[Indices], left: bool) -> tuple[Indices, Indices]:
    """Tokens and their mask, [rows, longest]."""
    lengths = as_indices([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if left else mask
    tokens = np.zeros(mask.shape, dtype=np.int64)
    tokens[mask] = np.concatenate(sequences)
    return tokens, np.ascontiguousarray(mask, dtype=np.int64)


@dataclass(eq=False)
class _Cohort:
    """Rows that began together. A stock cache can drop and repeat its rows, but not take in new ones."""

    mask: Indices
    cache: Any = None


_Context = tuple[_Cohort, int]


class RowBackend(Backend):
    name = "rows"
    shares_prefixes = False
    # Some recurrent models let padding into their state; then only prompts of one length share a batch.
    pads_prompts = True

    @cached_property
    def _accepted(self) -> set[str]:
        return set(inspect.signature(self.model.forward).parameters)

    def hidden_states(self, sequences: Sequence[Indices]) -> tuple[Tensor, Sequence[Indices]]:
        tokens, mask = _pad(sequences, left=False)
        inputs = {"input_ids": self.tensor(tokens), "attention_mask": self.tensor(mask)}
        hidden, _ = head_inputs(self.model, self.head.layer, use_cache=False, **inputs)
        return hidden.flatten(0, 1), list(np.arange(tokens.size).reshape(tokens.shape))

    def extend(self, cohort: _Cohort, tokens: Indices) -> Tensor:
        """Run the tokens that end the cohort's mask. Returns each row's last hidden state."""
        cache_name = next(
            name for name in ("cache", "cache_params", "past_key_values") if name in self._accepted
        )
        inputs = {"input_ids": self.tensor(tokens), "attention_mask": self.tensor(cohort.mask)}
        if "position_ids" in self._accepted:
            inputs["position_ids"] = self.tensor((cohort.mask.cumsum(1) - 1).clip(0)[:, -tokens.shape[1] :])
        hidden, output = head_inputs(
            self.model, self.head.layer, use_cache=True, **inputs, **{cache_name: cohort.cache}
        )
        cohort.cache = output[cache_name]
        return hidden[:, -1]

    def decoder(self) -> "RowDecoder":
        return RowDecoder(self)


class RowDecoder:
    def __init__(self, backend: RowBackend) -> None:
        self._backend = backend
        self._padding = _MAX_PADDING if backend.pads_prompts else 0

    def room_for(self, prompt_tokens: int, reply_tokens: int, replies: int) -> int:
        return replies * (prompt_tokens + self._padding + reply_tokens)

    def clear(self) -> None:
        """A cohort's cache goes with its last context."""

    def keep(self, context: _Context) -> None:
        """A stock cache cannot take in a row's next turn, so each turn runs its whole context."""

    def drop(self, kept: None) -> None:
        pass

    def prefill(self, prompts: Sequence[Indices]) -> tuple[list[_Context], Tensor]:
        batches: list[list[int]] = []
        for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
            length = len(prompts[index])
            if (
                not batches
                or length - len(prompts[batches[-1][0]]) > self._padding
                or length * (len(batches[-1]) + 1) > 8 * PREFILL_TOKENS
            ):
                batches.append([])
            batches[-1].append(index)
        work = []
        for members in batches:
            tokens, mask = _pad([prompts[index] for index in members], left=True)
            work.append((_Cohort(mask), tokens, members))
        return self._advance(work)

    def decode(self, contexts: Sequence[_Context], tokens: Sequence[int]) -> tuple[list[_Context], Tensor]:
        by_cohort: dict[_Cohort, list[int]] = {}
        for index, (cohort, _) in enumerate(contexts):
            by_cohort.setdefault(cohort, []).append(index)
        work = []
        for cohort, members in by_cohort.items():
            rows = as_indices([contexts[index][1] for index in members])
            if not np.array_equal(rows, np.arange(len(cohort.mask))):
                cohort.cache.reorder_cache(self._backend.tensor(rows))
            cohort.mask = np.pad(cohort.mask[rows], ((0, 0), (0, 1)), constant_values=1)
            work.append((cohort, as_indices(tokens)[members, None], members))
        return self._advance(work)

    def _advance(self, work: list[tuple[_Cohort, Indices, list[int]]]) -> tuple[list[_Context], Tensor]:
        """Extend each cohort, and put the results back in the order of the members' numbers."""
        hidden = torch.cat([self._backend.extend(cohort, tokens) for cohort, tokens, _ in work])
        contexts = [(cohort, row) for cohort, _, members in work for row in range(len(members))]
        order = np.argsort(np.concatenate([members for _, _, members in work]))
        return [contexts[index] for index in order], hidden[self._backend.tensor(order)]

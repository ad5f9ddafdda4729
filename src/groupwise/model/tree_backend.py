"""The backend that computes every shared token once, through our attention in the stock model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from groupwise.model.backend import PREFILL_TOKENS, Backend
from groupwise.model.head import head_inputs
from groupwise.model.kv_cache import KVCache
from groupwise.model.operators import Operators
from groupwise.model.tree import Indices, Spans, TokenTree, as_indices, common_prefix, prefix_order

ATTENTION_NAME = "groupwise_tree"
# A reply takes its slots this many at a time, so that its keys lie together in memory.
_RUN = 16


class _Pass:
    """Travels through the stock model as a keyword. FSDP would copy a dataclass at each layer."""

    def __init__(self, spans: Spans, operators: Operators, cache: KVCache | None, slots: Tensor) -> None:
        self.spans, self.operators, self.cache, self.slots = spans, operators, cache, slots
        self.windows: list[int | None] = []  # of the layers so far


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    token_tree: _Pass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or others.get("s_aux") is not None:
        raise NotImplementedError("its attention uses a mask of its own, or sinks")
    q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    if token_tree.cache is not None:
        k, v = token_tree.cache.write(len(token_tree.windows), token_tree.slots, k, v)
    token_tree.windows.append(sliding_window)
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return token_tree.operators.attention(q, k, v, token_tree.spans, scale, sliding_window, softcap)[
        None
    ], None


class TreeBackend(Backend):
    name = "tree"
    shares_prefixes = True

    def attach(self) -> None:
        """Route the model's attention here. Raises if the model's own settings say that it cannot be."""
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"it has {' and '.join(sorted(others))} layers")
        if not self.model.is_backend_compatible():
            raise NotImplementedError("its attention cannot be replaced")
        AttentionInterface.register(ATTENTION_NAME, _attention)
        self.model.set_attn_implementation(ATTENTION_NAME)
        # A window longer than the start-up check's sequences would go unnoticed there.
        one = as_indices([0])
        with torch.no_grad():
            windows = self._run(one, Spans.ending([one], [1]), None)[1]
        windowed = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
        if windowed and not any(windows):
            raise NotImplementedError("it applies its sliding window through a mask")

    def _run(self, tokens: Indices, spans: Spans, cache: KVCache | None) -> tuple[Tensor, list[int | None]]:
        state = _Pass(spans, self.head.operators, cache, self.tensor(spans.slots))
        hidden, _ = head_inputs(
            self.model,
            self.head.layer,
            input_ids=self.tensor(tokens)[None],
            position_ids=self.tensor(spans.positions)[None],
            use_cache=False,
            token_tree=state,
        )
        return hidden[0], state.windows

    def extend(self, tokens: Sequence[Indices], paths: Sequence[Indices], cache: KVCache) -> Tensor:
        """Run tokens that end the paths, writing them to the cache. Returns the last hidden state of each."""
        spans = Spans.ending(paths, [len(run) for run in tokens])
        hidden = self._run(np.concatenate(tokens), spans, cache)[0]
        return hidden[self.tensor(spans.table[:, 0] + spans.table[:, 1] - 1)]

    def hidden_states(self, sequences: Sequence[Indices]) -> tuple[Tensor, Sequence[Indices]]:
        tree, nodes = TokenTree.merge(sequences)
        return self._run(tree.tokens, tree.spans(), None)[0], nodes

    def decoder(self) -> "TreeDecoder":
        return TreeDecoder(self)


@dataclass(frozen=True, eq=False)
class _Context:
    tokens: Indices
    slots: Indices  # of each token, then those set aside for the next ones

    @property
    def path(self) -> Indices:
        return self.slots[: len(self.tokens)]


class TreeDecoder:
    def __init__(self, backend: TreeBackend) -> None:
        self._backend = backend
        self.cache = KVCache()
        self._live: list[_Context] = []
        self._kept: dict[_Context, None] = {}

    def clear(self) -> None:
        for context in self._live:
            self.cache.release(context.slots)
        self._live = []

    def keep(self, context: _Context) -> _Context:
        self.cache.retain(context.path)
        self._kept[kept := _Context(context.tokens, context.path)] = None
        return kept

    def drop(self, kept: _Context) -> None:
        del self._kept[kept]
        self.cache.release(kept.slots)

    def room_for(self, prompt_tokens: int, reply_tokens: int, replies: int) -> int:
        return prompt_tokens + replies * (reply_tokens + _RUN)

    def prefill(self, prompts: Sequence[Indices]) -> tuple[list[_Context], Tensor]:
        contexts: dict[int, _Context] = {}
        passes: list[list[tuple[int, int, int]]] = [[]]  # prompt, first position, end position
        cached = donors = [*self._live, *self._kept]
        room = PREFILL_TOKENS
        for index in prefix_order(prompts):
            prompt = prompts[index]
            # The last token is always run, for its hidden state.
            prefixes = (donor.path[: common_prefix(donor.tokens, prompt[:-1])] for donor in donors)
            shared = max(prefixes, key=len, default=prompt[:0])
            self.cache.retain(shared)
            path = np.concatenate([shared, self.cache.allocate(len(prompt) - len(shared))])
            contexts[index] = _Context(prompt, path)
            donors, start = [*cached, contexts[index]], len(shared)
            while start < len(prompt):
                if not room:
                    passes.append([])
                    room = PREFILL_TOKENS
                end = min(len(prompt), start + room)
                passes[-1].append((index, start, end))
                room, start = room - (end - start), end
        states: dict[int, Tensor] = {}
        for pieces in passes:
            tokens = [prompts[index][start:end] for index, start, end in pieces]
            paths = [contexts[index].path[:end] for index, _, end in pieces]
            hidden = self._backend.extend(tokens, paths, self.cache)
            states.update(zip((index for index, _, _ in pieces), hidden, strict=True))
        created = [contexts[index] for index in range(len(prompts))]
        self._live = self._live + created
        return created, torch.stack([states[index] for index in range(len(prompts))])

    def decode(self, contexts: Sequence[_Context], tokens: Sequence[int]) -> tuple[list[_Context], Tensor]:
        unclaimed, held = dict.fromkeys(self._live), []
        for context in contexts:
            if context in unclaimed:
                del unclaimed[context]  # the first child inherits the references and the spare slots
                held.append(context.slots)
            else:
                self.cache.retain(context.path)
                held.append(context.path)
        for context in unclaimed:
            self.cache.release(context.slots)
        added, self._live = as_indices(tokens)[:, None], []
        for context, token, slots in zip(contexts, added, held, strict=True):
            if len(slots) == len(context.tokens):
                slots = np.concatenate([slots, self.cache.allocate(_RUN)])
            self._live.append(_Context(np.concatenate([context.tokens, token]), slots))
        return self._live, self._backend.extend(list(added), [live.path for live in self._live], self.cache)

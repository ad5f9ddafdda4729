"""The local sampler: one scheduler over either backend.

Replies that are still identical share a row, finished ones leave at once, and waiting ones come in when the
KV cache has room for the longest that they may become.
"""

from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groupwise.errors import RunError
from groupwise.model.backend import Backend, Decoder
from groupwise.model.tree import as_indices
from groupwise.sampling.reply import Reply, Vocabulary
from groupwise.sampling.sampler import Completion, Request

# More replies at once than this gain nothing on a CPU, and only take memory.
_CPU_REPLIES, _ACCELERATOR_REPLIES = 256, 1024
_SHARE_OF_FREE_MEMORY = 0.4


@dataclass
class _Row:
    context: Any
    replies: list[Reply]


class LocalSampler:
    def __init__(
        self,
        backend: Backend,
        vocabulary: Vocabulary,
        *,
        cache_tokens: int | None = None,
        max_replies: int | None = None,
    ) -> None:
        """By default the cache's budget comes from the free memory, each time that sampling starts."""
        self._backend, self._vocabulary, self._cache_tokens = backend, vocabulary, cache_tokens
        on_cpu = backend.device.place.type == "cpu"
        self._max_replies = max_replies or (_CPU_REPLIES if on_cpu else _ACCELERATOR_REPLIES)
        self._version = self._budget = 0
        self._waiting: deque[Reply] = deque()
        self._rows: list[_Row] = []
        self._hidden = torch.empty(0)  # of each row's last token
        self._decoder: Decoder | None = None

    def submit(self, request: Request) -> Future[Completion]:
        if request.version != self._version:
            raise ValueError(f"policy version {request.version} was asked for, but {self._version} is loaded")
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a prompt, and room for a token")
        reply = Reply(request, self._vocabulary)
        self._waiting.append(reply)
        return reply.future

    def publish(self, version: int) -> None:
        if any(not reply.future.done() for reply in (*self._waiting, *self._running())):
            raise ValueError("the weights changed while replies were being sampled")
        self._version, self._rows, self._decoder = version, [], None

    def step(self) -> bool:
        if not self._rows and not self._waiting:
            return False
        with torch.no_grad(), self._backend.device.autocast():
            if self._decoder is None:
                self._decoder = self._backend.decoder()
                free = self._backend.device.free_bytes() * _SHARE_OF_FREE_MEMORY
                self._budget = self._cache_tokens or int(free / self._backend.token_bytes)
            if self._waiting:
                self._admit(self._decoder)
            if self._rows:
                self._draw()
            self._advance(self._decoder)
        return True

    def _running(self) -> list[Reply]:
        return [reply for row in self._rows for reply in row.replies]

    def _fitting(self, decoder: Decoder) -> int:
        """How many of the waiting replies fit beside the running ones. One always fits an empty cache."""
        running, alike, room = self._running(), Counter[tuple[int, int]](), self._budget
        for index in range(min(len(running) + len(self._waiting), self._max_replies)):
            request = (
                running[index] if index < len(running) else self._waiting[index - len(running)]
            ).request
            # Requests of one group hold the same prompt object; equal copies are only over-counted.
            sizes, kind = (len(request.prompt), request.max_tokens), (id(request.prompt), request.max_tokens)
            room += decoder.room_for(*sizes, alike[kind]) if alike[kind] else 0
            alike[kind] += 1
            room -= decoder.room_for(*sizes, alike[kind])
            if room < 0 and index > 0:
                return max(0, index - len(running))
        return min(len(self._waiting), self._max_replies - len(running))

    def _admit(self, decoder: Decoder) -> None:
        count = self._fitting(decoder)
        # A pass over prompts reads all the weights, so it waits until it is worth that.
        if count < len(self._waiting) and 2 * count < len(self._running()):
            return
        by_prompt: dict[tuple[int, ...], list[Reply]] = {}
        for reply in _alive(self._waiting.popleft() for _ in range(count)):
            by_prompt.setdefault(reply.request.prompt, []).append(reply)
        if by_prompt:
            contexts, hidden = decoder.prefill([as_indices(prompt) for prompt in by_prompt])
            self._hidden = torch.cat([self._hidden, hidden]) if self._rows else hidden
            self._rows += [_Row(*row) for row in zip(contexts, by_prompt.values(), strict=True)]

    def _draw(self) -> None:
        by_temperature: dict[float, list[tuple[int, Reply]]] = {}
        for index, row in enumerate(self._rows):
            for reply in row.replies:
                by_temperature.setdefault(reply.request.temperature, []).append((index, reply))
        for temperature, entries in by_temperature.items():
            used, rows = np.unique([index for index, _ in entries], return_inverse=True)
            hidden: Tensor = self._hidden[self._backend.tensor(used)]
            uniforms = np.array([reply.next_uniform for _, reply in entries])
            draws = self._backend.head.draw(hidden, rows, uniforms, temperature)
            if not np.isfinite(draws.logprobs).all():
                raise RunError("The model's logits are no longer finite. Lower train.learning_rate.")
            for index, (_, reply) in enumerate(entries):
                reply.add(draws.tokens[index], draws.logprobs[index], draws.entropies[index])

    def _advance(self, decoder: Decoder) -> None:
        children: dict[tuple[int, int], list[Reply]] = {}
        for index, row in enumerate(self._rows):
            for reply in _alive(row.replies):
                children.setdefault((index, reply.ids[-1]), []).append(reply)
        if not children:
            self._rows, self._decoder = [], None  # the learner can use the cache's memory
            return
        parents = [self._rows[index].context for index, _ in children]
        contexts, self._hidden = decoder.decode(parents, [token for _, token in children])
        self._rows = [_Row(*row) for row in zip(contexts, children.values(), strict=True)]


def _alive(replies: Iterable[Reply]) -> list[Reply]:
    return [reply for reply in replies if not reply.future.done()]

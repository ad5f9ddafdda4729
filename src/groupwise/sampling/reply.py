"""One reply while it is being sampled, and the rules that end it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from groupwise.randomness import uniforms
from groupwise.sampling.sampler import Completion, Request

# Tokens decoded before the earliest that a stop string can start in, for spaces and split characters.
_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Vocabulary:
    stop_ids: frozenset[int]
    decode: Callable[[Sequence[int], bool], str]  # ids, and whether special tokens are spelled out


@dataclass(eq=False)
class Reply:
    request: Request
    vocabulary: Vocabulary
    future: Future[Completion] = field(default_factory=Future)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0

    @cached_property
    def _uniforms(self) -> np.ndarray:
        return uniforms(self.request.key, self.request.max_tokens)

    @property
    def next_uniform(self) -> float:
        return float(self._uniforms[len(self.ids)])

    def add(self, token: int, logprob: float, entropy: float) -> None:
        """Take a token. If it is the last, the future is done."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.entropy += entropy
        is_stop = token in self.vocabulary.stop_ids
        stopped = is_stop or self._has_stop_string()
        if not stopped and len(self.ids) < self.request.max_tokens:
            return
        text = self.vocabulary.decode(self.ids[:-1] if is_stop else self.ids, False)
        end = min(
            (text.find(stop) + len(stop) for stop in self.request.stop if stop in text), default=len(text)
        )
        completion = Completion(
            tuple(self.ids), tuple(self.logprobs), text[:end], not stopped, self.request.version, self.entropy
        )
        with suppress(InvalidStateError):  # cancelled meanwhile
            self.future.set_result(completion)

    def _has_stop_string(self) -> bool:
        if not self.request.stop:
            return False
        # A token is at least a byte, so the tail holds any stop string that the last token completed.
        tail = self.ids[-max(len(stop.encode()) for stop in self.request.stop) - _CONTEXT_TOKENS :]
        text = self.vocabulary.decode(tail, True)
        found = [stop for stop in self.request.stop if stop in text]
        # A tail that starts inside a character can spell what the whole text does not.
        return any(stop in self.vocabulary.decode(self.ids, True) for stop in found)

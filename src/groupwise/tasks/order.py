"""The order of training: an endless stream of problems, epoch after epoch."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from groupwise.episodes import Problem
from groupwise.randomness import permutation, stream_key


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return permutation(stream_key("order", seed, epoch), count)


class ProblemStream:
    def __init__(self, problems: Sequence[Problem], order: str, seed: int) -> None:
        self.problems, self._order, self._seed = problems, order, seed

    def at(self, position: int) -> tuple[Problem, int]:
        """The problem at a position in the stream, and its epoch. No state is involved."""
        epoch, index = divmod(position, len(self.problems))
        if self._order == "shuffle":
            index = _shuffled(self._seed, epoch, len(self.problems))[index]
        return self.problems[index], epoch

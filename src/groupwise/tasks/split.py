"""Holding problems out. All copies of a problem go to the same side."""

import heapq
from collections.abc import Sequence

from groupwise.config.schema import TaskConfig
from groupwise.episodes import Problem
from groupwise.errors import UsageError
from groupwise.randomness import stream_key
from groupwise.tasks.problems import family

_MOST_BY_DEFAULT = 256


def distinct(problems: Sequence[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.id == family(problem)]


def hold_out(problems: Sequence[Problem], task: TaskConfig) -> list[Problem]:
    """The choice depends on `split_seed` and the prompts, and not on their order."""
    originals = distinct(problems)
    if task.holdout is None:
        count = min(len(originals) // 5, _MOST_BY_DEFAULT)
    else:
        count = (
            task.holdout if isinstance(task.holdout, int) else max(1, round(task.holdout * len(originals)))
        )
    if count >= len(originals):
        raise UsageError(
            f"task.holdout is {count}, but there are only {len(originals)} distinct problems, "
            "so none would be left to train on."
        )
    return heapq.nsmallest(
        count, originals, key=lambda problem: stream_key("split", task.split_seed, problem.id)
    )


def without(problems: Sequence[Problem], held_out: Sequence[Problem]) -> list[Problem]:
    held = {family(problem) for problem in held_out}
    return [problem for problem in problems if family(problem) not in held]

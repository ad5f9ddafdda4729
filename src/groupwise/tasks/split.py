"""Holding problems out. All copies of a prompt go to the same side."""

import heapq
from collections.abc import Sequence

from groupwise.config.schema import TaskConfig
from groupwise.episodes import Problem
from groupwise.errors import UsageError
from groupwise.randomness import stream_key
from groupwise.tasks.problems import family

_MOST_BY_DEFAULT = 256


def hold_out(problems: Sequence[Problem], task: TaskConfig) -> list[Problem]:
    """The choice depends on `split_seed` and the prompts, and not on their order."""
    distinct = {family(problem): problem for problem in reversed(problems)}
    if task.holdout is None:
        count = min(len(distinct) // 5, _MOST_BY_DEFAULT)
    else:
        count = task.holdout if isinstance(task.holdout, int) else max(1, round(task.holdout * len(distinct)))
    if count >= len(distinct):
        raise UsageError(
            f"task.holdout is {count}, but there are only {len(distinct)} distinct problems, "
            "so none would be left to train on."
        )
    chosen = heapq.nsmallest(count, distinct, key=lambda name: stream_key("split", task.split_seed, name))
    return [distinct[name] for name in chosen]


def without(problems: Sequence[Problem], held_out: Sequence[Problem]) -> list[Problem]:
    held = {family(problem) for problem in held_out}
    return [problem for problem in problems if family(problem) not in held]

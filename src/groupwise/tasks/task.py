"""A config's task, as problems to train on and problems held out."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from groupwise.config.schema import TaskConfig
from groupwise.episodes import Problem
from groupwise.errors import UsageError, suggest
from groupwise.tasks import addition
from groupwise.tasks.problems import to_problems
from groupwise.tasks.reading import read_rows
from groupwise.tasks.split import hold_out, without

log = logging.getLogger(__name__)

Rows: TypeAlias = Iterable[Mapping[str, Any] | str]

_GENERATORS = {"addition": addition.generate}


@dataclass(frozen=True)
class Task:
    train: list[Problem]
    held_out: list[Problem]
    grader: str | None  # the built-in reward that says whether an answer is right


def content_hash(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        # The type stands in for an object that JSON cannot hold: its repr may contain its address.
        text = json.dumps([problem.id, problem.columns], default=lambda value: type(value).__name__)
        digest.update(text.encode())
    return digest.hexdigest()


def _problems(source: Rows | str, task: TaskConfig, argument: str) -> list[Problem]:
    if isinstance(source, str | Path):
        return to_problems(read_rows(Path(source)), task, str(source), "line")
    rows = [{"prompt": row} if isinstance(row, str) else row for row in source]
    if isinstance(source, Mapping) or not all(isinstance(row, Mapping) for row in rows):
        raise UsageError(f'{argument} should be a list of rows such as {{"prompt": "..."}}.')
    return to_problems(list(enumerate(rows, 1)), task, argument, "row")


def load_task(task: TaskConfig, data: Rows | None = None, eval_data: Rows | None = None) -> Task:
    """`data` and `eval_data` take the place of the config's."""
    if task.name and task.name not in _GENERATORS:
        raise UsageError(
            f'task.name: there is no built-in task "{task.name}". {suggest(task.name, _GENERATORS)}'
        )
    source = task.data if data is None else data
    if source is None and task.name:
        source = _GENERATORS[task.name](task.split_seed)
    if source is None:
        raise UsageError('The config has no task. Set task.data to a file, or task.name = "addition".')
    problems = _problems(source, task, "data")
    eval_source = task.eval_data if eval_data is None else eval_data
    held_out = hold_out(problems, task) if eval_source is None else _problems(eval_source, task, "eval_data")
    train = without(problems, held_out)
    if not train:
        raise UsageError("Every problem is also in the evaluation data, so none is left to train on.")
    if eval_source is not None and len(train) < len(problems):
        log.warning(
            "%d problems are also in the evaluation data and are not trained on.", len(problems) - len(train)
        )
    return Task(train, held_out, task.name)

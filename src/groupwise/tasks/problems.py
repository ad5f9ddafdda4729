"""From rows to problems: choosing the columns, and giving each problem a stable id."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from groupwise.config.schema import TaskConfig
from groupwise.episodes import Message, Problem
from groupwise.errors import UsageError, suggest
from groupwise.tasks.prompts import read_prompt, refuse_media

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
_ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "solution")


def _choose(
    columns: Sequence[str], key: str, named: str | None, usual: Sequence[str], source: str
) -> str | None:
    if named and named not in columns:
        raise UsageError(f'{key}: {source} has no column "{named}". {suggest(named, columns)}')
    return named or next((name for name in usual if name in columns), None)


def prompt_id(prompt: str | Sequence[Message]) -> str:
    """The same for the same prompt, wherever it stands in whichever file."""
    text = prompt if isinstance(prompt, str) else json.dumps(prompt, sort_keys=True, default=str)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def family(problem: Problem) -> str:
    """What the copies of one prompt have in common."""
    return problem.id.partition("-")[0]


def to_problems(
    rows: Sequence[tuple[int, Mapping[str, Any]]], task: TaskConfig, source: str, unit: str
) -> list[Problem]:
    """`rows` are numbered in `unit`s, lines or rows, for messages."""
    if not rows:
        raise UsageError(f"{source} has no rows.")
    columns = list(dict.fromkeys(column for _, row in rows for column in row))
    prompt_column = _choose(columns, "task.prompt_column", task.prompt_column, _PROMPT_COLUMNS, source)
    answer_column = _choose(columns, "task.answer_column", task.answer_column, _ANSWER_COLUMNS, source)
    if prompt_column is None:
        raise UsageError(f"{source} has no prompt column among {', '.join(columns)}. Set task.prompt_column.")
    problems, copies = [], Counter[str]()
    for number, row in rows:
        try:
            refuse_media(row)
            prompt = read_prompt(row.get(prompt_column))
        except ValueError as error:
            raise UsageError(f"{source}, {unit} {number}: {error}.") from None
        values = {column: row.get(column) for column in columns}
        if answer_column:
            values["answer"] = values[answer_column]
        name = prompt_id(prompt)
        copies[name] += 1
        problems.append(Problem(name if copies[name] == 1 else f"{name}-{copies[name]}", prompt, values))
    return problems

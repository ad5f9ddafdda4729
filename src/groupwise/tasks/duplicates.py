"""Reporting problems that stand in the data more than once, and those whose copies disagree."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from groupwise.episodes import Problem
from groupwise.rewards.answers.gold import UnreadableGoldError, gold_number, read_gold
from groupwise.tasks.problems import family

log = logging.getLogger(__name__)


def _said(answer: Any) -> str:
    gold = read_gold(answer)
    return gold.text.replace(" ", "") or gold.words


def _agree(first: Any, second: Any) -> bool:
    if repr(first) == repr(second):
        return True
    with suppress(UnreadableGoldError):
        value = gold_number(first)
        return value == gold_number(second) if value is not None else _said(first) == _said(second)
    return False


def report_duplicates(problems: Sequence[Problem], source: str, compare_answers: bool) -> None:
    copies = [problem for problem in problems if problem.id != family(problem)]
    if not copies:
        return
    originals = {problem.id: problem for problem in problems}
    log.warning(
        "%s has %s duplicate rows, such as %s, which repeats %s. They are kept, on one side of the split.",
        source,
        f"{len(copies):,}",
        copies[0].place,
        originals[family(copies[0])].place,
    )
    conflicts = {
        family(copy): copy
        for copy in reversed(copies if compare_answers else [])
        if not _agree(copy.columns["answer"], originals[family(copy)].columns["answer"])
    }
    if conflicts:
        name, copy = conflicts.popitem()
        log.warning(
            "%d of its problems have conflicting answers: %s says %.60r, but %s says %.60r.",
            len(conflicts) + 1,
            originals[name].place,
            originals[name].columns["answer"],
            copy.place,
            copy.columns["answer"],
        )

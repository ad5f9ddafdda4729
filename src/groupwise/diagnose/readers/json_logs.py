"""`trainer_state.json`, JSON Lines, and tables as JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from groupwise.errors import UsageError

Rows = list[dict[str, Any]]

_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder()


def _values(text: str, start: int, name: str) -> Iterator[Any]:
    """One after another. What is no JSON, such as a row that a kill cut off, is skipped to the line's end."""
    faults = 0
    while (start := _BETWEEN_ROWS.match(text, start).end()) < len(text) and text[start] != "]":  # type: ignore[union-attr]
        try:
            value, start = _DECODER.raw_decode(text, start)
            yield value
        except ValueError as error:
            # Each error counts the lines before it, so very many would take quadratic time.
            if (faults := faults + 1) > 100:
                raise UsageError(f"{name} is damaged: {error}") from None
            start = text.find("\n", start) + 1 or len(text)


def _rows_in(value: Any) -> Rows:
    if isinstance(value, list):
        return [row for row in value if isinstance(row, dict)]
    if not isinstance(value, dict):
        return []
    if columns := {
        key: column for key, column in value.items() if isinstance(column, list) and len(column) > 1
    }:
        nested = max(map(_rows_in, columns.values()), key=len)
        return nested or [
            dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=False)
        ]
    return [value]


def read_json_log(text: str, name: str) -> tuple[str, Rows]:
    """The format and the rows."""
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, dict) and "log_history" in value:
            return "trainer_state", _rows_in(value["log_history"] or [])
        return "json", _rows_in(value)
    is_lines = text[: text.find("\n", text.find("{"))].rstrip().endswith("}") and text.lstrip().startswith(
        "{"
    )
    history = None if is_lines else _HISTORY.search(text)
    start = history.end() if history else 0 if is_lines else text.find("[") + 1
    rows = [row for row in _values(text, start, name) if isinstance(row, dict)]
    return "trainer_state" if history else "jsonl" if is_lines else "json", rows

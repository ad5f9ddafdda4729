"""CSV that is safe to open."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def to_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)] if rows else []
    csv.writer(text, lineterminator="\n").writerows(map(_inert, line) for line in lines)
    return text.getvalue()

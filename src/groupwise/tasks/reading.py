"""Reading rows from a JSONL file."""

import json
from pathlib import Path
from typing import Any

from groupwise.errors import UsageError


def read_rows(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """Each row, with the number of its line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise UsageError(f"Cannot read the data file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text.") from error
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: not valid JSON ({error}).") from error
        if not isinstance(row, dict):
            raise UsageError(f'{path}, line {number}: should be an object such as {{"prompt": "..."}}.')
        rows.append((number, row))
    return rows

"""Writing files so that a reader never sees half of one, and values that JSON and UTF-8 cannot hold."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def storable(text: str) -> str:
    """The text with lone surrogates, which UTF-8 has no bytes for, spelled out."""
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {storable(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int):
        return value
    return _plain(value.tolist() if hasattr(value, "tolist") else str(value))


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null, and an unknown object its text."""
    return json.dumps(_plain(value), indent=indent, ensure_ascii=False)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A hidden path to write a file or a folder to. It takes the place of `path` once it is whole on disk."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    remove(draft)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            _sync(written)
        if path.is_dir():
            remove(path)
        draft.replace(path)
        _sync(path.parent)
    finally:
        remove(draft)


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as draft:
        draft.write_text(to_json(value, indent=2) + "\n", encoding="utf-8")

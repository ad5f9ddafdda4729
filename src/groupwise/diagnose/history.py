"""One run's metrics, by their roles, whichever trainer wrote them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from groupwise.diagnose.names import COMPONENT, COMPONENT_STD, Meaning, Names, trainer_of
from groupwise.runs.run import Run

_WRAPPED = re.compile(r"[\w.]+\(([^(),]+)(?:,[^()]*)?\)|(\d+) ?/ ?\d+")
_MOST_NAMES = 20_000
_DEPTH = 3


def number(value: Any) -> float | None:
    """Also from "0.5", "50%", "np.float64(0.5)" and, for a step, "5/100"."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        if not isinstance(value, str) or len(value) > 100:
            return None
    text = value.strip().replace("\u2212", "-")
    if text.endswith("%"):
        return (share := number(text[:-1].replace("%", "x"))) and share / 100
    if wrapped := _WRAPPED.fullmatch(text):
        return number(wrapped[1] or wrapped[2])
    return number(text) if text != value else None


def _tamed(values: np.ndarray) -> np.ndarray:
    """Within a range whose squares neither overflow nor vanish."""
    tamed = np.where(np.abs(values) < 1e-60, 0, values.clip(-1e60, 1e60))
    return np.where(np.isfinite(values), tamed, values)


@dataclass(frozen=True, eq=False)
class Series:
    name: str  # as the log has it
    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def where(self, kept: np.ndarray) -> "Series":
        return Series(self.name, self.steps[kept], self.values[kept])

    def step(self, index: int) -> int:
        return int(self.steps[index])

    def in_order(self) -> "Series":
        """After a resume, steps come again, and replace all from there on. A shuffled log is only sorted."""
        is_shuffled = (np.diff(self.steps) < 0).sum() > max(1, len(self) / 4)
        ordered = self.where(np.argsort(self.steps, kind="stable")) if is_shuffled else self
        later = np.minimum.accumulate(ordered.steps[::-1])[::-1]
        return ordered.where(ordered.steps < np.append(later[1:], np.inf))


@dataclass
class History:
    path: str
    format: str
    name: str | None = None  # where the path holds several runs
    trainer: str | None = None
    raw: dict[str, Series] = field(default_factory=dict)  # by role, with values that are not finite
    parts: dict[str, Series] = field(default_factory=dict)  # of the reward
    part_spreads: dict[str, Series] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)  # names of numbers that have no role
    run: Run | None = None  # if it is ours
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # of ours, problem by problem

    def get(self, role: str) -> Series | None:
        series = self.raw.get(role)
        return (series and series.where(np.isfinite(series.values))) or None

    @property
    def label(self) -> str:
        return self.name or self.path

    @property
    def steps(self) -> int:
        """The last step, or the count of them where they start at 0."""
        trained = [series for role, series in self.raw.items() if role != "held_out"]
        last = (series.step(-1) for series in [*self.raw.values(), *self.parts.values()])
        return max([0, *last, *map(len, trained)])


class Collector:
    """Takes rows, and keeps the numbers that have a role."""

    def __init__(self, names: Names) -> None:
        self._names, self._rows = names, 0
        self._meanings: dict[str, Meaning | None] = {}
        self._columns: dict[str, tuple[list[int], list[Any]]] = {}  # rows and values

    def add(self, row: Mapping[Any, Any]) -> None:
        self._take(row, "", _DEPTH)
        self._rows += 1

    def extend(self, rows: Iterable[Mapping[Any, Any]]) -> "Collector":
        for row in rows:
            self.add(row)
        return self

    def _take(self, row: Mapping[Any, Any], prefix: str, depth: int) -> None:
        columns, meanings, index = self._columns, self._meanings, self._rows
        for key, value in row.items():
            name = prefix + key if prefix else key
            if type(value) is dict:
                if depth:
                    self._take(value, "" if key in ("data", "metrics") else f"{name}/", depth - 1)
                continue
            if name not in meanings and len(meanings) < _MOST_NAMES:
                meanings[name] = self._names.meaning(str(name))
                columns |= {name: ([], [])} if meanings[name] else {}
            if value is not None and (column := columns.get(name)):
                column[0].append(index)
                column[1].append(value)

    def _numbers(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        rows, values = self._columns[name]
        read = list(map(number, values))
        kept = np.array([value is not None for value in read], dtype=bool)
        return np.array(rows, dtype=np.int64)[kept], np.array(read, dtype=float)[kept]

    def _steps(self, columns: Iterable[tuple[np.ndarray, np.ndarray]], measured: np.ndarray) -> np.ndarray:
        """A row without one has that of the row before. Without any, the rows of training are counted."""
        for rows, values in columns:
            rows, values = rows[known := np.abs(values) < 1e15], values[known]
            if len(values) and (values.max() > values.min() or len(values) == self._rows < 3):
                return np.append(0, values)[np.searchsorted(rows, np.arange(self._rows), side="right")]
        return np.cumsum(measured).astype(float)

    def history(self, path: str, form: str, name: str | None = None) -> History:
        history = History(path, form, name, trainer_of([str(key) for key in self._meanings]))
        history.unknown = [str(key) for key, meaning in self._meanings.items() if not meaning]
        found = [
            (meaning, key, *self._numbers(key)) for key in self._columns if (meaning := self._meanings[key])
        ]
        found = sorted(
            (entry for entry in found if len(entry[2])), key=lambda entry: (entry[0].rank, -len(entry[2]))
        )
        measured, evaluated = np.zeros((2, self._rows), dtype=bool)
        for meaning, _, rows, values in (entry for entry in found if entry[0].role != "step"):
            (evaluated if meaning.role == "held_out" else measured)[rows[np.isfinite(values)]] = True
        steps = self._steps(
            ((rows, values) for meaning, _, rows, values in found if meaning.role == "step"),
            measured | (evaluated & ~measured.any()),
        )
        for meaning, key, rows, values in (entry for entry in found if entry[0].role != "step"):
            # Tables spell an empty cell NaN, too: in a row of evaluation, or where a part does not apply.
            is_gap = (
                ~np.isfinite(values)
                if meaning.part or meaning.role == "held_out"
                else (evaluated & ~measured)[rows]
            )
            kept = {COMPONENT: history.parts, COMPONENT_STD: history.part_spreads}.get(
                meaning.role, history.raw
            )
            if not is_gap.all():
                series = Series(key, steps[rows], _tamed(values))
                kept.setdefault(meaning.part or meaning.role, series.where(~is_gap).in_order())
        return history

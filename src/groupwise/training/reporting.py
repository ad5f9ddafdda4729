"""Everywhere that a step's results go: the folder, the display, the trackers and the caller."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from groupwise.config.schema import Config
from groupwise.episodes import Episode, Group
from groupwise.runs.writer import RunWriter
from groupwise.training.progress import Progress
from groupwise.training.trackers import Tracking

OnStep: TypeAlias = Callable[[dict[str, Any]], object]


class Reporting:
    def __init__(self, config: Config, writer: RunWriter, progress: Progress, on_step: OnStep | None) -> None:
        self._names, self._progress, self._on_step = config.train.trackers, progress, on_step
        self._trackers: list[Tracking] = []
        self.writer = writer

    def begin(self, step: int, steps: int) -> None:
        self._trackers = [
            Tracking(name, self.writer.folder, dict(self.writer.record), step) for name in self._names
        ]
        self._progress.begin(step, steps)

    def show_step(self, row: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        self._progress.show_step(row, episodes)
        for tracker in self._trackers:
            tracker.log("train", row)
        if self._on_step:
            self._on_step(dict(row))

    def add_evaluation(self, summary: Mapping[str, Any], groups: Sequence[Group]) -> None:
        self.writer.add_evaluation(summary, groups)
        self._progress.show_evaluation(summary)
        for tracker in self._trackers:
            tracker.log("eval", summary)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

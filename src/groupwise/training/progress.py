"""What a run shows on stderr: a live display on a terminal, and plain lines anywhere else."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from time import monotonic
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from groupwise.episodes import Episode
from groupwise.terminal import excerpt, printable

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 30
_TIMED_STEPS = 10


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _accuracy(summary: Mapping[str, Any]) -> str:
    is_share = all(example["score"] in (0, 1, None) for example in summary["examples"])
    return _figure(summary["accuracy"], ".1%" if is_share else ".4g")


class Progress(logging.Handler):
    """Everything goes through the log, so that the run's log file has it too."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._console = Console(stderr=True, force_jupyter=False, highlight=False)
        self._live: Live | None = None
        self._steps = 0
        self._accuracy = self._sample = ""
        self._sampled_at = -float("inf")
        self._step_seconds: list[float] = []

    @contextmanager
    def showing(self) -> Iterator[None]:
        logger = logging.getLogger("groupwise")
        level, propagate = logger.level, logger.propagate
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)
            logger.propagate = propagate
            if self._live:
                with suppress(OSError):
                    self._live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False) or (self._live and getattr(record, "on_display", False)):
            return
        is_warning = record.levelno >= logging.WARNING
        text = Text(
            "Warning: " * is_warning + printable(record.getMessage()), style="yellow" if is_warning else ""
        )
        with suppress(OSError):  # a closed terminal is no reason to stop training
            self._console.print(text, soft_wrap=True)

    def begin(self, step: int, steps: int) -> None:
        self._steps = steps
        if self._console.is_interactive:
            self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False)
            self._live.start()
            self._draw(step, f"step {step}/{steps}")

    def show_evaluation(self, summary: Mapping[str, Any]) -> None:
        self._accuracy = _accuracy(summary)
        log.info(
            "step %d: held-out accuracy %s on %d problems",
            summary["step"],
            self._accuracy,
            summary["problems"],
        )

    def show_step(self, row: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        self._step_seconds = [*self._step_seconds[1 - _TIMED_STEPS :], row["step_time"]]
        left = sum(self._step_seconds) / len(self._step_seconds) * (self._steps - row["step"])
        parts = [
            f"step {row['step']}/{self._steps}",
            f"reward {_figure(row['reward'], '.3f')}",
            f"held-out {self._accuracy}" if self._accuracy else "",
            f"{row['tokens/sampled'] / row['step_time']:,.0f} tokens/s",
            f"{timedelta(seconds=round(left))} left",
        ]
        line = "  ".join(filter(None, parts))
        log.info("%s", line, extra={"on_display": True})
        if monotonic() - self._sampled_at > _SAMPLE_SECONDS:
            episode, self._sampled_at = episodes[0], monotonic()
            prompt, reply = (excerpt(message["content"], 160) for message in episode.messages[-2:])
            self._sample = f"sample: {prompt} -> {reply} (reward {_figure(episode.reward, 'g')})"
            log.info("%s", self._sample, extra={"on_display": True})
        self._draw(row["step"], line)

    def _draw(self, step: int, line: str) -> None:
        if self._live:
            bar = ProgressBar(total=self._steps, completed=step, width=min(72, self._console.width))
            with suppress(OSError):
                self._live.update(
                    Group(bar, Text(), Text(line), Text(self._sample, style="dim")), refresh=True
                )

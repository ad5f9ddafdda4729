"""Writing a run folder."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Any, Self

from groupwise.episodes import Group
from groupwise.errors import UsageError
from groupwise.runs.episode_table import write_episodes
from groupwise.runs.files import FORMAT_VERSION, atomically, remove, to_json, write_json
from groupwise.runs.launch_log import LaunchLog
from groupwise.runs.run import Run
from groupwise.runs.trainer_state import trainer_state

log = logging.getLogger(__name__)

# trainer_state.json is rewritten whole, so doing that at every step would take quadratic time.
_STATE_SECONDS = 30


def _taken(folder: Path) -> UsageError:
    holds = (
        "already holds a run"
        if (folder / "run.json").exists()
        else "already exists and is not an empty folder"
    )
    return UsageError(f"out: {folder} {holds}, and is never overwritten. Choose another with out=FOLDER.")


def refuse_existing(out: str | None) -> None:
    folder = Path(out or "").expanduser()
    if out and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise _taken(folder)


def _claim(out: str | None) -> Path:
    """Making `logs/` is the claim: of two processes, only one can succeed."""
    numbered = (Path("runs", f"{number:03}") for number in itertools.count(1))
    for folder in [Path(out).expanduser()] if out else (path for path in numbered if not path.exists()):
        try:
            (folder / "logs").mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"out: cannot create {folder}: {error.strerror}.") from error
        return folder.absolute()
    raise _taken(folder)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class RunWriter:
    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder, self._record = folder, record
        self._state_written = -float("inf")

    @classmethod
    def create(cls, out: str | None, launch_log: LaunchLog) -> Self:
        refuse_existing(out)
        writer = cls(_claim(out), {"format_version": FORMAT_VERSION, "status": "running", "started": _now()})
        writer.update()
        launch_log.write_to(writer.folder / "logs")
        log.info("Writing the run to %s", writer.folder)
        return writer

    def update(self, **fields: Any) -> None:
        """Add to `run.json`."""
        self._record |= fields
        write_json(self.folder / "run.json", self._record)

    def add_rollouts(self, batch: int, steps: Mapping[int, Sequence[Group]]) -> None:
        write_episodes(
            self.folder / f"rollouts/batch-{batch:06}.parquet", batch, steps, self._record["rewards"]
        )

    def add_metrics(self, row: Mapping[str, Any]) -> None:
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(to_json(row) + "\n")
        if monotonic() - self._state_written > _STATE_SECONDS:
            self._write_trainer_state()

    def add_evaluation(self, summary: Mapping[str, Any], groups: Sequence[Group]) -> None:
        path = self.folder / f"evals/step-{summary['step']}.json"
        names = list(dict.fromkeys([*self._record["rewards"], summary["metric"]]))
        write_episodes(path.with_suffix(".parquet"), None, {summary["step"]: groups}, names)
        write_json(path, summary)

    def save_model(self, save: Callable[[Path], None]) -> None:
        with atomically(self.folder / "model") as draft:
            save(draft)

    def finish(self, status: str, error: str | None = None) -> None:
        self._write_trainer_state()
        self.update(status=status, error=error, ended=_now())

    def discard(self) -> None:
        """Take back a run that never made a step."""
        for name in ("logs", "evals", "rollouts", "run.json"):
            remove(self.folder / name)
        if not any(self.folder.iterdir()) and self.folder != Path.cwd():
            self.folder.rmdir()

    def _write_trainer_state(self) -> None:
        if "config" in self._record:
            write_json(
                self.folder / "trainer_state.json", trainer_state(self._record, Run(self.folder).metrics)
            )
            self._state_written = monotonic()

"""The process of one run of a study: `python -m groupwise.study.worker FOLDER RUN`."""

import os
import signal
import sys
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from groupwise.errors import RunError, UsageError
from groupwise.runs.folder import wait_until_free
from groupwise.study.plan import StudyPlan
from groupwise.study.planning import departures
from groupwise.terminal import printable
from groupwise.threads import leave
from groupwise.training.api import launch
from groupwise.training.request import Request


def _end_with_parent() -> None:
    os.read(0, 1)  # the study holds the other end, and never writes
    os.kill(os.getpid(), signal.SIGTERM)


def _verify(planned: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    if lines := departures(planned, record):
        raise UsageError("Since the study began, this has changed: " + "; ".join(map(str.strip, lines)))


def main(folder: Path, name: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    plan = StudyPlan.read(folder)
    cell = next(cell for cell in plan.cells if cell.name == name)
    planned = plan.records[cell.dataset][cell.arm]
    torch.set_num_threads(plan.threads)
    wait_until_free(plan.run_folder(cell))  # the run of a study that was killed may still be saving
    config = planned["config"] | {"seed": cell.seed, "out": str(plan.run_folder(cell))}
    try:
        run = launch(config, partial(Request.read, "train"), resume=True, verify=partial(_verify, planned))
    except (UsageError, RunError) as error:
        leave(printable(" ".join(str(error).split())))
    except KeyboardInterrupt:
        leave("Interrupted.")
    leave(None if run.status == "completed" else run.record["error"] or "Interrupted.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

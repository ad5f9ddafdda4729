"""Real processes that start in a moment, as forks of one that has imported torch already."""

import gc
import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "groupwise.training.session",
        "groupwise.model.leaves",
        "groupwise.diagnose.page",
        "transformers.models.llama.modeling_llama",
        "peft",
        "pandas",
    ]
)


def _as_program(module, arguments, output, prepare, *given):
    with Path(output).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.dup2(os.pipe()[0], 0)  # which stays open, as a parent's would
    gc.freeze()  # as in conftest.py
    if prepare:
        prepare(*given)
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__")


def start(module, arguments, output, prepare=None, *given):
    process = _CONTEXT.Process(
        target=_as_program, args=[module, arguments, output, prepare, *given], daemon=True
    )
    process.start()
    return process


def _leave_no_report():
    importlib.import_module("groupwise.training.session").leave_report = lambda _: None  # as in conftest.py


class StudyProcess:
    """In place of `LocalProcess`."""

    def __init__(self, order):
        self._process = start("groupwise.study", order.arguments, order.output, _leave_no_report)
        self.terminate = self._process.terminate

    def has_ended(self):
        return not self._process.is_alive()

    def wait(self):
        self._process.join()
        return self._process.exitcode


@dataclass
class Ended:
    returncode: int
    output: str


def sabotage(place, number):
    home, owner, name, nth = place.split()
    target = importlib.import_module(home)
    target = target if owner == "-" else getattr(target, owner)
    real, calls = getattr(target, name), []

    def counted(*arguments, **options):
        calls.append(0)
        if len(calls) == int(nth):
            os.kill(os.getpid(), number)
        return real(*arguments, **options)

    setattr(target, name, counted)


def sabotaged(place, number, *arguments):
    """A command that gets a signal at the nth call of a function, which may be deep inside a save."""
    with tempfile.NamedTemporaryFile("r") as output:
        process = start("groupwise", arguments, output.name, sabotage, place, number)
        process.join(300)
        return Ended(process.exitcode, output.read())

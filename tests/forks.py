"""Real processes that start in a moment, as forks of one that has imported torch already."""

import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "groupwise.training.session",
        "groupwise.model.leaves",
        "groupwise.model.kernels.cpu.activation",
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
    gc.freeze()  # these two as in conftest.py
    importlib.import_module("groupwise.training.session").leave_report = lambda _: None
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


class StudyProcess:
    """In place of `LocalProcess`."""

    def __init__(self, order):
        self._process = start("groupwise.study", order.arguments, order.output)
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


def run(module, arguments, *preparation):
    with tempfile.NamedTemporaryFile("r") as output:
        process = start(module, arguments, output.name, *preparation)
        try:
            process.join(600)
        finally:
            process.terminate()
        return Ended(process.exitcode, output.read())


def _prepare_ranks():
    multiprocessing.current_process().daemon = False  # or it could have no children
    importlib.import_module("groupwise.training.fsdp_worker")
    importlib.import_module("torch").set_num_threads(1)
    # A fork would keep torchrun's handlers.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.getsignal(number)))


def under_torchrun(script, *arguments, ranks):
    """A script under the real torchrun, which forks its ranks."""
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--start-method=fork"
    return run("torch.distributed.run", [*options, "--run-path", script, *arguments], _prepare_ranks)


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
    return run("groupwise", arguments, sabotage, place, number)

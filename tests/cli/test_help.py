import shlex
import subprocess
import sys

import pytest

from groupwise import cli
from tests.released.surface import commands


@pytest.mark.parametrize("path", [path for path, _ in commands()], ids=" ".join)
def test_each_command_has_an_example_that_it_accepts(command, monkeypatch, path):
    monkeypatch.setenv("COLUMNS", "200")
    status, shown, _ = command(*path, "--help")
    words = shlex.split(shown.partition("Example: groupwise ")[2].splitlines()[0].partition(" > ")[0])
    assert (status, tuple(words[: len(path)])) == (0, path)
    cli.application().parse_args(words, exit_on_error=False)


def test_help_imports_nothing_slow():
    line = [sys.executable, "-X", "importtime", "-m", "groupwise", "--help"]
    lines = subprocess.run(line, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "cyclopts" in imported
    assert not imported & {"torch", "numpy", "pydantic", "httpx", "asyncio", "pyarrow"}

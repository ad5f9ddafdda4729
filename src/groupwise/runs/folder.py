"""Choosing a run's folder, and holding it against other processes."""

import itertools
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from groupwise.errors import UsageError

LOCK = ".lock"

_DEFAULT_PARENT = Path("runs")


def _is_unused(folder: Path) -> bool:
    """A launch that was killed before it wrote anything leaves its lock file and a draft at most."""
    return not folder.exists() or (
        folder.is_dir() and all(path.name in (LOCK, ".run.json.partial") for path in folder.iterdir())
    )


def check_out(out: str | None, resume: bool) -> Path | None:
    """The folder to use, or None for a new numbered one."""
    if out is None:
        numbered = [
            path
            for path in _DEFAULT_PARENT.glob("*")
            if path.name.isdecimal() and (path / "run.json").is_file()
        ]
        return max(numbered, key=lambda path: int(path.name), default=None) if resume else None
    folder = Path(out).expanduser()
    if _is_unused(folder) or (resume and (folder / "run.json").is_file()):
        return folder
    if (folder / "run.json").is_file():
        raise UsageError(
            f"out: {folder} already holds a run, and is never overwritten. Go on with it by --resume, "
            "or choose another with out=FOLDER."
        )
    raise UsageError(f"out: {folder} exists and is not an empty folder. Choose another with out=FOLDER.")


def _new_numbered() -> Path:
    _DEFAULT_PARENT.mkdir(exist_ok=True)
    for number in itertools.count(1):
        try:
            (_DEFAULT_PARENT / f"{number:03}").mkdir()
        except FileExistsError:
            continue
        break
    return _DEFAULT_PARENT / f"{number:03}"


def claim(out: str | None, resume: bool) -> tuple[Path, BaseFileLock]:
    """The folder, and its lock. The system releases a lock when its process dies, however it dies."""
    try:
        folder = check_out(out, resume) or _new_numbered()
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
        lock.acquire()
    except Timeout:
        raise UsageError(f"out: another process is writing to {folder}. Wait for it, or stop it.") from None
    except OSError as error:
        raise UsageError(f"out: cannot write to {error.filename or out}: {error.strerror}.") from error
    try:
        check_out(str(folder), resume)  # another process may have come and gone meanwhile
    except UsageError:
        lock.release()
        raise
    return folder.absolute(), lock

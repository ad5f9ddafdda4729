"""The time and memory that archiving, verifying and restoring a run of 2 GB take."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_run(folder):
    """A real run, with one large file, many small ones and a large table of transcripts added."""
    from scaling import save_small_model

    import groupwise
    from groupwise.episodes import Episode, Group, Problem
    from groupwise.runs.episode_table import write_episodes

    save_small_model(folder / "model")
    config = {
        "out": folder / "run",
        "model": {"name": folder / "model"},
        "task": {"name": "addition", "holdout": 4},
    }
    groupwise.train(config | {"rollout": {"max_tokens": 4}, "train": {"steps": 1}})
    (files := folder / "run/episodes/batch-000000").mkdir(parents=True)
    (files / "large.bin").write_bytes(os.urandom(1_300_000_000))
    for number in range(20_000):
        (files / f"{number}.log").write_text(os.urandom(15_000).hex())
    transcripts = (({"role": "user", "content": os.urandom(250_000).hex()},) for _ in range(400))
    group = Group(0, tuple(Episode(Problem("p", "q", {}), 0, (), said, "completed") for said in transcripts))
    write_episodes(folder / "run/rollouts/batch-000001.parquet", 1, {2: [group]}, [])


def main():
    with tempfile.TemporaryDirectory() as name:
        writer = multiprocessing.Process(
            target=write_run, args=[folder := Path(name)]
        )  # whose memory is not to count
        writer.start()
        writer.join()
        for arguments in (
            ["create", "run", "archive"],
            ["verify", "archive"],
            ["restore", "archive", "back"],
        ):
            started = time.perf_counter()
            with subprocess.Popen(
                [sys.executable, "-m", "groupwise", "archive", *arguments], cwd=folder
            ) as process:
                _, status, usage = os.wait4(process.pid, 0)
            assert not status
            print(
                f"{arguments[0]}: {time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 1e3:.0f} MB",
                flush=True,
            )
        print(f"{sum(path.stat().st_size for path in (folder / 'back').rglob('*.*')) / 1e9:.1f} GB in all")


if __name__ == "__main__":
    main()

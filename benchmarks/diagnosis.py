"""How long `groupwise diagnose` takes, from the start of its process, for short and very long logs."""

import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

NAMES = [
    *("loss", "grad_norm", "learning_rate", "kl", "entropy", "epoch", "num_tokens", "step_time"),
    *("reward", "reward_std", "frac_reward_zero_std", "rewards/format/mean", "rewards/format/std"),
    *(f"completions/{name}" for name in ("mean_length", "min_length", "max_length", "clipped_ratio")),
    *(f"clip_ratio/{name}_mean" for name in ("low", "high", "region")),
]


def write_logs(folder, steps):
    rows = [{name: random.random() for name in NAMES} | {"step": step} for step in range(1, steps + 1)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows}, indent=2))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "console.log").write_text("".join(f"{row}\n" for row in rows))
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    with (folder / "events.out.tfevents").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=1, file_version="brain.Event:2").SerializeToString())
        for row in rows:
            for name in NAMES:
                event = Event(wall_time=1, step=row["step"])
                event.summary.value.add(tag=f"train/{name}", simple_value=row[name])
                writer.write(event.SerializeToString())


def main():
    for steps in (300, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            write_logs(Path(folder), steps)
            for path in sorted(Path(folder).iterdir()):
                started = time.perf_counter()
                result = subprocess.run(
                    [sys.executable, "-m", "groupwise", "diagnose", path, "--json"],
                    capture_output=True,
                    check=True,
                )
                assert json.loads(result.stdout)[0]["steps"] == steps
                print(f"{path.name}, {steps:,} steps: {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main()

"""Whether memory, threads and open files stay flat over 200 steps with KL, checkpoints and evaluations."""

import tempfile
from pathlib import Path
from statistics import median

import psutil
from scaling import save_small_model
from workloads import dense_reward

import groupwise


def main(steps=200, window=25):
    process, readings = psutil.Process(), []
    with tempfile.TemporaryDirectory() as folder:
        save_small_model(Path(folder, "model"))
        config = {
            "out": f"{folder}/run",
            "model": {"name": f"{folder}/model"},
            "task": {"name": "addition", "holdout": 16},
            "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 24},
            "objective": {"kl": 0.04},
            "train": {"steps": steps, "save_every": 10, "keep_checkpoints": 2},
            "eval": {"every": 20},
        }

        def measure(_):
            readings.append((process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()))

        groupwise.train(config, rewards=[dense_reward], on_step=measure)
    print("| Steps | Memory | Threads | Open files |\n|---|---|---|---|")
    for start in range(0, steps, window):
        memory, threads, files = map(median, zip(*readings[start : start + window], strict=True))
        print(f"| {start + 1} to {start + window} | {memory:,.0f} MB | {threads} | {files} |")


if __name__ == "__main__":
    main()

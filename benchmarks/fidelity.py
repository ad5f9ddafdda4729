"""Comparing nine dumps of 49,152 positions by 512 tokens, beside a plain loop over the positions."""

import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

POSITIONS, TOP, VOCABULARY, CANDIDATES, LOOPED = 49_152, 512, 150_000, 9, 2048


def write_dumps(folder):
    generator, width = np.random.default_rng(0), TOP + 64
    logits = -np.log(np.arange(1, width + 1)) * generator.uniform(1, 4, (POSITIONS, 1))
    ids = (generator.integers(VOCABULARY, size=(POSITIONS, 1)) + 257 * np.arange(width)) % VOCABULARY
    meta = {"corpus": "made up", "ctx": 4096, "chunks": 24, "topk": TOP, "first_scored": 2048}
    for number in range(1 + CANDIDATES):
        noisy = (logits + 0.04 * number * generator.normal(size=logits.shape)).astype(np.float32)
        noisy -= np.log(np.exp(noisy).sum(1, keepdims=True))
        order = np.argsort(-noisy, axis=1)[:, :TOP]
        np.savez(
            folder / f"{number}.npz",
            top_ids=np.take_along_axis(ids, order, 1).astype(np.int32),
            top_lps=np.take_along_axis(noisy, order, 1),
            tok_id=ids[:, 0],
            tok_lp=noisy[:, 0],
            meta=json.dumps(
                meta | {"model": str(number), "vocab": VOCABULARY, "scored_positions": POSITIONS}
            ),
        )


def plain_loop(paths):
    """The last candidate's mean over the first window, and the seconds that all candidates took."""
    dumps = [
        (np.load(path)["top_ids"][:LOOPED].tolist(), np.load(path)["top_lps"][:LOOPED].tolist())
        for path in paths
    ]
    started, totals = time.perf_counter(), [0.0] * CANDIDATES
    for position in range(LOOPED):
        p, *others = (dict(zip(ids[position], logprobs[position], strict=True)) for ids, logprobs in dumps)
        common = set(p).intersection(*others)
        p_rest = max(1 - sum(math.exp(p[token]) for token in common), 1e-12)
        for index, q in enumerate(others):
            q_rest = max(1 - sum(math.exp(q[token]) for token in common), 1e-12)
            totals[index] += sum(math.exp(p[token]) * (p[token] - q[token]) for token in common)
            totals[index] += p_rest * math.log(p_rest / q_rest)
    return totals[-1] / LOOPED, time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.Process(
            target=write_dumps, args=[Path(folder)]
        )  # whose memory is not to count
        writer.start()
        writer.join()
        paths, started = sorted(Path(folder).iterdir()), time.perf_counter()
        command = [sys.executable, "-m", "groupwise", "fidelity", "compare", *paths, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            result, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
        print(f"groupwise: {time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB")
        mean, seconds = plain_loop(paths)
        assert math.isclose(mean, result["candidates"][-1]["window_kld"][0], rel_tol=1e-6)
        print(f"plain loop, KL only: {seconds * POSITIONS / LOOPED:.0f} s, extrapolated from one window")


if __name__ == "__main__":
    main()

"""Held-out accuracy on the demo's task, by the clock and by step, of TRL and of groupwise. Draws a picture.

Both run one script, with only the import changed. A finished run is kept in `--out`, and is not made again.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from against_trl import ALLOCATOR
from matplotlib.figure import Figure
from peak import processor

import groupwise
from groupwise.config.schema import TaskConfig
from groupwise.tasks.addition import last_number_reward
from groupwise.tasks.task import load_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EVALUATION = {"model": {"name": MODEL}, "task": {"name": "addition"}, "rollout": {"max_tokens": 32}}
# TRL's ways to compute: plain fp32, its default of bf16 arithmetic on fp32 weights, and bf16 weights.
PRECISIONS = {
    "fp32": {"bf16": False},
    "mixed": {"bf16": True},
    "bf16": {"bf16": False, "model_init_kwargs": {"dtype": "bfloat16"}},
}
COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#cc79a7", "#e69f00", "#009e73")  # one for each possible arm


def train(arm, seed, steps, every, folder):
    """Returns the seconds of training before each saved step. Loading and saving are not on the clock."""
    from datasets import Dataset
    from transformers import TrainerCallback

    name, _, precision = arm.partition("-")
    library = importlib.import_module("trl" if name == "trl" else "groupwise.trl")
    seconds, saved = [], {}

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, args, state, control, model, processing_class, **_):
            seconds.append(time.perf_counter() - self.started)
            if state.global_step % every == 0:
                saved[state.global_step] = sum(seconds)
                for part in model, processing_class:
                    part.save_pretrained(folder / str(state.global_step))

    own = {"groupwise_overrides": ["model.dtype=bfloat16"]} if arm == "groupwise-mixed" else {}
    settings = library.GRPOConfig(
        str(folder / "run"),
        seed=seed,
        use_cpu=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=4,
        max_completion_length=32,
        loss_type="grpo",
        learning_rate=1e-5,
        lr_scheduler_type="cosine",
        adam_beta2=0.95,
        max_steps=steps,
        save_strategy="no",
        disable_tqdm=True,
        **PRECISIONS[precision] | own,
    )
    problems = load_task(TaskConfig(name="addition")).train
    rows = [
        {"prompt": [{"role": "user", "content": item.prompt}], "answer": item.columns["answer"]}
        for item in problems
    ]
    library.GRPOTrainer(
        MODEL, last_number_reward, settings, Dataset.from_list(rows), callbacks=[Clock()]
    ).train()
    return saved


def measure(arm, seed, options):
    """[step, seconds, accuracy] at each saved step. Every model is scored by the same evaluation."""
    if not (path := options.out / f"{arm}-{seed}-{options.steps}.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            own = f"--steps={options.steps}", f"--every={options.every}", f"--out={folder}"
            command = [sys.executable, __file__, "--one", arm, str(seed), *own]
            environment = os.environ | (ALLOCATOR if arm.startswith("trl") else {})
            subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
            saved = json.loads(Path(folder, "saved.json").read_text())
            scores = groupwise.evaluate(EVALUATION, model=[Path(folder, step) for step in saved])
        points = [
            [int(step), saved[step], item["accuracy"]] for step, item in zip(saved, scores, strict=True)
        ]
        path.write_text(json.dumps(points))
    return json.loads(path.read_text())


def label(arm):
    return arm.replace("trl", "TRL").replace("-", ", ").replace("mixed", "bf16 on fp32 weights")


def draw(curves, path):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_clock, by_step = figure.subplots(1, 2, sharey=True)
    for colour, (arm, seeds) in zip(COLOURS, curves.items(), strict=False):
        for axes, across in (by_clock, seeds[:, :, 1] / 60), (by_step, seeds[:, :, 0]):
            axes.plot(across.T, 100 * seeds[:, :, 2].T, color=colour, linewidth=0.8, alpha=0.4)
            axes.plot(
                across.mean(0),
                100 * seeds[:, :, 2].mean(0),
                "o-",
                color=colour,
                linewidth=2,
                label=label(arm),
            )
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", color="#e6e9ec")
    by_clock.set(xlabel="minutes of training", ylabel="held-out accuracy, %", ylim=(0, None))
    by_step.set(xlabel="steps")
    by_step.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    arms = ["groupwise-fp32", "groupwise-mixed", "trl-fp32", "trl-mixed", "trl-bf16"]
    parser.add_argument("--arms", nargs="+", default=arms, help="TRAINER-PRECISION")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--every", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-accuracy"))
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.one:
        saved = train(options.one[0], int(options.one[1]), options.steps, options.every, options.out)
        (options.out / "saved.json").write_text(json.dumps(saved))
        return
    start = [0, 0, groupwise.evaluate(EVALUATION)[0]["accuracy"]]
    # Seed by seed, so that a slow spell of the machine hits all arms.
    points = {
        (arm, seed): [start, *measure(arm, seed, options)] for seed in options.seeds for arm in options.arms
    }
    curves = {arm: np.array([points[arm, seed] for seed in options.seeds]) for arm in options.arms}
    draw(curves, options.out / "time-to-accuracy.png")
    print(f"{processor()}\n\n| Trainer | Step | Seconds | Accuracy | By seed |\n" + "|---" * 5 + "|")
    for arm, seeds in curves.items():
        for own in seeds.transpose(1, 0, 2)[1:]:
            step, seconds, accuracy = own.mean(0)
            by_seed = ", ".join(f"{value:.1%}" for value in own[:, 2])
            print(f"| {label(arm)} | {step:.0f} | {seconds:.0f} | {accuracy:.1%} | {by_seed} |")


if __name__ == "__main__":
    main()

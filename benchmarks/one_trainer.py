"""Run one trainer on one workload in this process, and print what was measured as a line of JSON."""

import argparse
import json
import resource
import sys
import tempfile
import time

import psutil
from workloads import LEARNING_RATE, WORKLOADS


def count_products():
    """A list whose one entry counts the floating-point operations of every linear layer and of the head."""
    from groupwise.model.kernels import product

    kernel, total = product._product, [0]

    def counted(a, b, c, shape, add, parts):
        total[0] += 2 * shape[0] * shape[1] * shape[2]
        kernel(a, b, c, shape, add, parts)

    product._product = counted
    return total


def run_groupwise(model, workload, steps, out, **_):
    import groupwise

    operations, rows = count_products(), []

    def note(row):
        names = "time/sampling", "time/training", "same_weight_logprob_abs_diff"
        measured = {"seconds": row["step_time"], "tokens": row["tokens/sampled"], "operations": operations[0]}
        rows.append(measured | {"ended": time.time()} | {name: row[name] for name in names})
        operations[0] = 0

    config = {
        "out": out,
        "model": {"name": model, "device": "cpu", "dtype": "float32"},
        "task": {"order": "file", "holdout": 0},
        "rollout": {name: getattr(workload, name) for name in ("prompts", "group_size", "max_tokens")},
        "train": {"steps": steps, "learning_rate": LEARNING_RATE},
    }
    groupwise.train(config, data=workload.rows(steps), rewards=[workload.reward], on_step=note)
    return rows


def run_trl(model, workload, steps, out, continuous, micro_batches):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    episodes, rows = workload.prompts * workload.group_size, []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.time()

        def on_step_end(self, *_, **__):
            rows.append({"seconds": time.time() - self.started, "ended": time.time()})

        def on_log(self, *_, logs, **__):
            if "completions/mean_length" in logs:
                rows[-1]["tokens"] = logs["completions/mean_length"] * episodes

    settings = GRPOConfig(
        output_dir=out,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=episodes // micro_batches,
        gradient_accumulation_steps=micro_batches,
        num_generations=workload.group_size,
        max_completion_length=workload.max_tokens,
        use_transformers_continuous_batching=continuous,
        # Left alone, its cache would take most of the machine's memory.
        transformers_continuous_batching_config={"max_memory_percent": 0.15} if continuous else None,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=0.0,
        max_steps=steps,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list(workload.rows(steps))
    GRPOTrainer(model, [workload.reward], settings, data, callbacks=[Timer()]).train()
    return rows


def peak_gigabytes():
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["groupwise", "trl", "trl-continuous"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--trl-micro-batches", type=int, default=1)
    options = parser.parse_args()
    run = run_groupwise if options.trainer == "groupwise" else run_trl
    with tempfile.TemporaryDirectory() as out:
        settings = {
            "continuous": options.trainer == "trl-continuous",
            "micro_batches": options.trl_micro_batches,
        }
        rows = run(options.model, WORKLOADS[options.workload], options.steps, out, **settings)
    startup = rows[0]["ended"] - rows[0]["seconds"] - psutil.Process().create_time()
    print(json.dumps({"steps": rows, "startup_seconds": startup, "peak_gigabytes": peak_gigabytes()}))


if __name__ == "__main__":
    main()

"""Runs that the tests make both alone and under torchrun: `rank_jobs.py FUNCTION FOLDER ...`."""

import json
import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch

import groupwise
from groupwise.config.loading import load_config
from groupwise.distributed.sharding import Slices
from groupwise.model.backend import Backend
from groupwise.sampling.engine import LocalSampler
from groupwise.training.fsdp_worker import FSDPWorker
from tests import toy


def late(completions, trainer_state, **_):
    """Every group of the first step ties, and its grading outlasts the ranks' timeout."""
    if not trainer_state.global_step and "RANK" in os.environ:
        time.sleep(3)
    return toy.vowels(completions) if trainer_state.global_step else [0.0] * len(completions)


def fading(completions, trainer_state, **_):
    """Every episode of the second step is censored."""
    return [math.nan] * len(completions) if trainer_state.global_step == 1 else toy.vowels(completions)


def sft(config, **options):
    rows = [{"prompt": row["prompt"], "completion": "a" * len(row["prompt"])} for row in toy.ROWS]
    return groupwise.sft(config, data=rows, **options)


def distil(config, **options):
    teacher = Path(config.model.name).with_name("qwen3")
    return toy.train(load_config(config, [f"objective.distill.teacher={teacher}"]), **options)


JOBS = {
    "a teacher and a bonus": (distil, "llama", "objective.entropy=0.5", "eval.temperature=1", "eval.top_k=5"),
    "uneven": (toy.train, "llama", "train.micro_batch_tokens=25", "train.max_grad_norm=0.1"),
    "begun alone": (toy.train, "llama", "objective.kl=0.1", "rollout.max_lag=1"),
    "an idle rank": (
        toy.train,
        "llama",
        "rollout.prompts=1",
        "rollout.group_size=3",
        "train.micro_batch_tokens=1",
        "rollout.max_tokens=20",
    ),
    "all idle": (
        lambda config, **options: toy.train(config, [late], **options),
        "llama",
        "eval.problems=0",
        "train.rank_timeout_seconds=5",
    ),
    "all censored": (
        lambda config, **options: toy.train(config, [fading], **options),
        "llama",
        "eval.problems=0",
        "rollout.max_censored=1",
        "train.weight_decay=0.1",
        "train.save_every=1",
    ),
    "tied weights": (
        toy.play,
        "qwen3",
        "train.updates_per_batch=2",
        "objective.surrogate=gspo",
        "train.steps=4",
    ),
    "lora": (toy.train, "llama", "model.lora.rank=1", "objective.kl=0.1"),
    "moe": (toy.train, "moe"),
    "hybrid": (toy.train, "hybrid"),
    "rows": (toy.train, "rows"),
    "sft": (sft, "llama", "train.micro_batch_tokens=20"),
    "bf16": (toy.train, "qwen3", "model.dtype=bfloat16"),
    "bf16 lora": (toy.train, "hybrid-moe", "model.dtype=bfloat16", "model.lora.rank=1"),
    "multimodal": (toy.train, "wrapped", "objective.kl=0.1"),
    "lagging agents": (toy.play, "hybrid", "rollout.max_lag=1", "train.steps=4"),
    "lora begun alone": (toy.train, "moe", 'model.lora.targets=["q_proj","experts"]', "objective.kl=0.1"),
    "copied layers": (
        toy.train,
        "llama",
        'model.lora={targets=["q_proj"],modules_to_save=["mlp","lm_head"]}',
    ),
}
# One step on branching trees, whose first moments are then its gradient. gpt-oss has sinks and a window.
ONE_STEP = "train.steps=1", "eval.problems=0", "train.micro_batch_tokens=120", "objective.surrogate=gspo"
SHARED = {
    f"shared {family}": (toy.play, family, *ONE_STEP)
    for family in ("qwen3", "hybrid", "moe", "gpt-oss", "lfm2", "odd heads")
}
SHARED["shared and checkpointed"] = (toy.play, "hybrid-moe", *ONE_STEP, "train.micro_batch_tokens=1")
SHARED["shared lora"] = (
    toy.train,
    "hybrid",
    *ONE_STEP,
    "model.lora.rank=2",
    "objective.kl=0.1",
    "objective.entropy=0.5",
)
ON_FOUR = "shared qwen3", "shared hybrid", "shared moe"


def work(name, models, out, *overrides):
    trainer, family, *own = (JOBS | SHARED)[name]
    base = {
        "out": str(out / name),
        "model": {"name": str(models / family), "device": "cpu"},
        "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 8},
        "train": {"steps": 3, "learning_rate": 1e-3},
    }
    return trainer(load_config(base, [*own, *overrides]), resume=True)


def interrupted(folder):
    """Ctrl-C reaches every rank in the middle of the second batch's backward pass."""
    real = FSDPWorker.backward_round

    def backward_round(*arguments):
        if (folder / "interrupted/moe/rollouts/batch-000001.parquet").exists():
            os.kill(os.getpid(), signal.SIGINT)
        return real(*arguments)

    with patch.object(FSDPWorker, "backward_round", backward_round):
        work(
            "moe",
            folder,
            folder / "interrupted",
            "train.steps=6",
            "train.updates_per_batch=2",
            "rollout.group_size=8",
        )


def out_of_memory(folder):
    """Rank 1 cannot sample the second batch."""
    real = LocalSampler.step

    def step(sampler):
        if os.environ["RANK"] == "1" and (folder / "full/moe/rollouts/batch-000000.parquet").exists():
            raise groupwise.RunError("no room")
        return real(sampler)

    with patch.object(LocalSampler, "step", step), suppress(groupwise.RunError):
        work("moe", folder, folder / "full", "eval.problems=0")


def kept_bytes(name, models, out, *overrides):
    """The most bytes of activations that one of a job's forward passes keeps for its backward pass."""
    real, sizes = Backend.forward, []

    def forward(*arguments):
        storages = {}

        def pack(value):
            if not isinstance(value._base if value._base is not None else value, torch.nn.Parameter):
                storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
            return value

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda value: value):
            result = real(*arguments)
        sizes.append(sum(storages.values()))
        return result

    with patch.object(Backend, "forward", forward):
        work(name, models, out, "train.micro_batch_tokens=4000", *overrides)
    return max(sizes)


def on_four(folder):
    for job in ON_FOUR:
        work(job, folder, folder / "four", "train.context_parallel=2")
    work("shared hybrid", folder, folder / "four in one team", "train.context_parallel=4")
    work("uneven", folder, folder / "two", "train.steps=5", f"out={folder / 'two/to resume on four'}")


def on_two(folder, server):
    for job in JOBS:
        assert work(job, folder, folder / "two").status == "completed"
    for job in SHARED:
        work(job, folder, folder / "two", "train.context_parallel=2")
    kept = [kept_bytes(job, folder, folder / "kept", "train.context_parallel=2") for job in ON_FOUR]
    (folder / f"kept-{os.environ['RANK']}").write_text(json.dumps(kept))
    interrupted(folder)
    out_of_memory(folder)
    try:
        work("uneven", folder, folder / "two", "train.steps=1")
    except (groupwise.UsageError, groupwise.RunError) as error:
        (folder / f"refused-{os.environ['RANK']}").write_text(type(error).__name__)
    work("uneven", folder, folder / "two", f"out={folder / 'two/to resume'}")
    for transport in "disk", "broadcast":
        served = f"sampler.base_url={server}", f"sampler.transport={transport}"
        work("uneven", folder, folder / transport, *served)


def hanging(folder, rank):
    """A rank never gets past the first weight that it reads."""
    if os.environ["RANK"] == rank:
        Slices.take = lambda *_: time.sleep(1000)
    work("uneven", folder, Path.cwd(), "train.rank_timeout_seconds=8")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])

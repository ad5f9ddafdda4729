"""A run's history in the format of the Hugging Face trainer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_OLDER_NAMES = {"completions/mean_length": "completion_length", "clip_ratio/region_mean": "clip_ratio"}


def _with_older_names(row: Mapping[str, Any]) -> dict[str, Any]:
    older = {old: row[new] for new, old in _OLDER_NAMES.items() if new in row}
    means = (key for key in row if key.startswith("rewards/") and key.endswith("/mean"))
    return {**row, **older, **{key.removesuffix("/mean"): row[key] for key in means}}


def trainer_state(record: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    last, config = metrics[-1] if metrics else {}, record["config"]
    step, epoch, max_steps = last.get("step", 0), last.get("epoch", 0.0), record.get("max_steps", 0)
    return {
        "epoch": epoch,
        "global_step": step,
        "max_steps": max_steps,
        "num_train_epochs": math.ceil(round(epoch / step * max_steps, 9)) if step else 0,
        "logging_steps": 1,
        "eval_steps": config["eval"]["every"],
        "save_steps": config["train"]["save_every"],
        "train_batch_size": config["rollout"]["prompts"] * config["rollout"]["group_size"],
        "num_input_tokens_seen": last.get("num_tokens", 0),
        "log_history": [_with_older_names(row) for row in metrics],
    }

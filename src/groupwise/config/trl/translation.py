"""From TRL's keys to ours."""

import sys
from typing import Any

from pydantic import ValidationError

from groupwise.config.explain import explain
from groupwise.config.schema import Config
from groupwise.config.trl.leftovers import note_leftovers
from groupwise.config.trl.recipe import Recipe
from groupwise.errors import UsageError
from groupwise.terminal import printable

Tables = dict[str, Any]

_AGGREGATIONS = {
    "grpo": "sequence",
    "sapo": "sequence",
    "dapo": "token",
    "cispo": "token",
    "bnpo": "token",
    "dr_grpo": "constant",
}
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
}
_REWARDS: dict[str, tuple[Tables, str]] = {
    "accuracy": ({"function": "math"}, "math, which compares exactly and refuses hedging"),
    "accuracy_reward": ({"function": "math"}, "math, which compares exactly and refuses hedging"),
    "reasoning_accuracy_reward": ({"function": "math"}, "math, which compares exactly and refuses hedging"),
    "format": ({"function": "format"}, "format, which does not ask for line breaks around the tags"),
    "think_format_reward": ({"function": "format", "pattern": "^<think>(?!.*<think>).*</think>"}, "format"),
    "get_soft_overlong_punishment": (
        {"function": "length", "max_tokens": 1280, "buffer_tokens": 256},
        "length",
    ),
}
_NO_MODEL = "set-model.name"


def _model(recipe: Recipe, name: str | None) -> Tables:
    loading, switches = recipe.table("model_init_kwargs"), recipe.table("chat_template_kwargs")
    name = name or recipe.get("model_name_or_path")
    if not name:
        recipe.note("missing", "model_name_or_path", "set model.name")
    if recipe.get("bf16") or recipe.get("fp16") or recipe.get("torch_dtype", "dtype"):
        keys = ", ".join(key for key in ("bf16", "fp16", "torch_dtype", "dtype") if recipe.get(key))
        recipe.note(
            "approximated", keys, "the weights stay in fp32, with bf16 arithmetic on a GPU that has it"
        )
    table = {
        "name": name or _NO_MODEL,
        "revision": recipe.get("model_revision") or loading.pop("revision", None),
        "device": "cpu" if recipe.get("use_cpu") else None,
        "chat_template": recipe.get("chat_template", "chat_template_path"),
        "thinking": switches.pop("enable_thinking", None),
    }
    for key, left in (("model_init_kwargs", loading), ("chat_template_kwargs", switches)):
        if left:
            recipe.note("unsupported", key, f"{', '.join(map(str, left))} cannot be passed")
    lora = {"rank": recipe.number("lora_r"), "alpha": recipe.number("lora_alpha")}
    targets = [target for target in recipe.texts("lora_target_modules") if target != "all-linear"]
    if recipe.get("use_peft"):
        table["lora"] = lora | {"targets": targets or None}
        if not recipe.gives("lora_target_modules"):
            recipe.note(
                "approximated", "lora_target_modules", "all linear layers are adapted, not peft's few"
            )
        if not recipe.gives("lora_dropout"):
            recipe.note("approximated", "lora_dropout", "dropout is always off, where TRL's default is 0.05")
    return table


def _task(recipe: Recipe) -> Tables:
    subsets = [name for name in recipe.texts("dataset_config", "dataset_configs") if name != "all"]
    if subsets[1:]:
        recipe.note("unsupported", "dataset_configs", "only the first is used")
    evaluates = recipe.get("eval_strategy", "evaluation_strategy") not in (None, False, "no")
    test_split, data = recipe.get("dataset_test_split"), recipe.get("dataset_name")
    recipe.get("do_eval")
    if not data:
        recipe.note("missing", "dataset_name", "set task.data, or pass data= in Python")
    if not (evaluates and data):
        recipe.note(
            "added", "task.holdout", "up to 256 problems are held out for evaluation; 0 trains on all"
        )
    if recipe.gives("max_prompt_length"):
        recipe.get("max_prompt_length")
        recipe.note(
            "approximated", "max_prompt_length", "prompts are never cut; rollout.max_context skips long ones"
        )
    return {
        "data": data,
        "subset": subsets[0] if subsets else None,
        "split": recipe.get("dataset_train_split"),
        "eval_split": (test_split or "test") if evaluates and data else None,
        "prompt_column": recipe.get("dataset_prompt_column"),
        "system_prompt": recipe.get("system_prompt"),
        "order": "shuffle" if recipe.get("shuffle_dataset") else "file",
    }


def _rewards(recipe: Recipe) -> Tables:
    names, weights = recipe.texts("reward_funcs"), recipe.texts("reward_weights")
    if not names and recipe.is_old and recipe.gives("dataset_name"):
        names = ["accuracy", "format"]
        recipe.note("assumed", "reward_funcs", "open-r1's default, accuracy and format")
    if not names:
        advice = (
            f"give them the weights {', '.join(weights)} under [rewards]"
            if weights
            else "without one, math is used"
        )
        recipe.note(
            "missing",
            "reward_funcs, reward_weights" if weights else "reward_funcs",
            f"add your rewards; {advice}",
        )
        return {}
    if weights and len(weights) != len(names):
        raise UsageError(f"reward_weights has {len(weights)} entries for {len(names)} reward_funcs.")
    tables: Tables = {}
    for name, weight in zip(names, weights or ["1"] * len(names), strict=True):
        module, _, function = name.rpartition(".")
        if name in _REWARDS:
            table = _REWARDS[name][0]
            recipe.note("approximated", "reward_funcs", f"{name} becomes our {_REWARDS[name][1]}")
        else:
            table = {"function": f"{module or 'rewards.py'}:{function}"}
            if not module:
                recipe.note(
                    "unsupported",
                    "reward_funcs",
                    f"{name} is not built in; put it in rewards.py, or remove its table",
                )
        tables[f"{function}_{len(tables) + 1}" if function in tables else function] = table | {
            "weight": weight if not weight.lstrip("-").replace(".", "", 1).isdigit() else float(weight)
        }
    return tables


def _batches(recipe: Recipe, processes: int | None) -> tuple[int, int]:
    """Problems a batch, and updates a batch. TRL's sizes count completions."""
    given = recipe.number("num_processes", positive=True)
    if not (processes or given):
        recipe.note(
            "assumed", "processes", "1; TRL's batch grows with them, so set --processes if there were more"
        )
    at_once = recipe.number("per_device_train_batch_size", positive=True) * (processes or given or 1)
    a_step = at_once * recipe.number("gradient_accumulation_steps", positive=True)
    size, rounds = (
        recipe.number(key, positive=True) for key in ("generation_batch_size", "steps_per_generation")
    )
    # Several rounds of sampling within one step all use the same weights, and so are one batch.
    completions = max(size or at_once * (rounds or 0), a_step)
    group = recipe.number("num_generations", positive=True)
    prompts = max(1, round(completions / group))
    updates = min(prompts, max(1, round(completions / a_step)))
    if prompts * group != completions or updates * a_step != completions or prompts % updates:
        sizes = f"{completions} completions in steps of {a_step} become {prompts} groups in {updates} updates"
        recipe.note("approximated", "per_device_train_batch_size, steps_per_generation", sizes)
    if recipe.number("num_iterations") != 1:
        recipe.note(
            "unsupported",
            "num_iterations",
            "an episode is trained on once; raise train.updates_per_batch instead",
        )
    return prompts, updates


def _surrogate(recipe: Recipe, loss: str) -> Tables:
    low, high = recipe.number("epsilon"), recipe.number("epsilon_high")
    high = low if high is None else high
    by_sequence = recipe.get("importance_sampling_level") not in (None, "token")
    if by_sequence and loss in ("sapo", "cispo"):
        recipe.note("unsupported", "importance_sampling_level", f"{loss} uses each token's own ratio")
    if loss == "sapo":
        return {
            "name": "sapo",
            "tau_pos": recipe.number("sapo_temperature_pos"),
            "tau_neg": recipe.number("sapo_temperature_neg"),
        }
    if loss == "cispo":  # for which TRL takes epsilon_high as the cap itself, with no floor
        return {"name": "cispo", "min": 0, "max": high}
    return {"name": "gspo" if by_sequence else "ppo", "low": low, "high": high}


def _objective(recipe: Recipe) -> Tables:
    loss, scaling, kl = (
        str(recipe.get("loss_type")),
        str(recipe.get("scale_rewards")).lower(),
        recipe.number("beta"),
    )
    if loss == "bnpo":
        recipe.note(
            "approximated", "loss_type", "bnpo averages over a micro-batch's tokens, and we over the step's"
        )
    elif loss not in _AGGREGATIONS:
        recipe.note("unsupported", "loss_type", f"{loss:.40} is replaced by ppo over tokens")
    if scaling not in ("true", "group", "false", "none"):
        recipe.note(
            "unsupported", "scale_rewards", "rewards are scaled by their group's deviation, not the batch's"
        )
    elif scaling not in ("false", "none"):
        recipe.note(
            "approximated", "scale_rewards", "1e-6 is added to a group's deviation, where TRL adds 1e-4"
        )
    if kl:
        weighted = (
            "; TRL also multiplies it by the ratio"
            if not recipe.is_old and recipe.get("use_bias_correction_kl") is not False
            else ""
        )
        recipe.note("approximated", "beta", f"the KL gradient is capped at a log-ratio of 5{weighted}")
    return {
        "surrogate": _surrogate(recipe, loss),
        "advantage": "centered" if scaling in ("false", "none") else "grpo",
        "aggregation": _AGGREGATIONS.get(loss, "token"),
        "kl": kl,
        "mask_truncated": recipe.get("mask_truncated_completions") or None,
    }


def _schedule(recipe: Recipe) -> Tables:
    kind, options, rate = (
        str(recipe.get("lr_scheduler_type")),
        recipe.table("lr_scheduler_kwargs"),
        recipe.number("learning_rate"),
    )
    floor = options.pop("min_lr_rate", None)
    if "min_lr" in options and rate:
        floor = Recipe(options, None).number("min_lr") / rate
    if kind not in _SCHEDULES or options.keys() - {"min_lr"}:
        key = "lr_scheduler_kwargs" if kind in _SCHEDULES else "lr_scheduler_type"
        recipe.note("unsupported", key, f"a plain {_SCHEDULES.get(kind, 'constant')} schedule is used")
    steps, ratio = recipe.number("warmup_steps") or 0, recipe.number("warmup_ratio")
    if kind == "constant" and (steps or ratio):
        recipe.note(
            "ignored", "warmup_steps, warmup_ratio", "the constant schedule has no warm-up in TRL either"
        )
        steps, ratio = 0, None
    if steps or ratio or kind != "constant":
        recipe.note(
            "approximated", "lr_scheduler_type", "the schedule is one step ahead: step 1 never has the rate 0"
        )
    return {
        "learning_rate": rate,
        "schedule": _SCHEDULES.get(kind, "constant"),
        "warmup_steps": steps if steps >= 1 else None,
        "warmup_ratio": None if steps >= 1 else steps or ratio or None,
        "min_lr_ratio": floor,
    }


def _period(recipe: Recipe, key: str, strategy: Any, steps: int | None) -> int | None:
    every = recipe.number(key)
    if strategy == "steps" and every and (every >= 1 or steps):
        return int(every if every >= 1 else max(1, round(every * (steps or 0))))
    if strategy not in (None, False, "no") or key == "save_steps":
        recipe.note(
            "approximated",
            f"{key.partition('_')[0]}_strategy, {key}",
            "it is done every 50 steps, and at the end",
        )
    return None


def _without_none(table: Tables) -> Tables:
    inner = {key: _without_none(value) if isinstance(value, dict) else value for key, value in table.items()}
    return {key: value for key, value in inner.items() if value is not None and value != {}}


def _translate(recipe: Recipe, model: str | None, processes: int | None) -> Tables:
    prompts, updates = _batches(recipe, processes)
    steps, epochs = max(0, recipe.number("max_steps") or 0) or None, recipe.number("num_train_epochs")
    if (max_tokens := recipe.number("max_completion_length")) is None:
        recipe.note("approximated", "max_completion_length", "replies end at 1,024 tokens")
    trackers = recipe.texts("report_to")
    if others := set(trackers) - {"tensorboard", "wandb", "none"}:
        recipe.note("ignored", "report_to", f"there is no tracker for {', '.join(sorted(others))}")
    return {
        "seed": recipe.number("seed"),
        "out": recipe.get("output_dir"),
        "model": _model(recipe, model),
        "task": _task(recipe),
        "rewards": _rewards(recipe),
        "rollout": {
            "prompts": prompts,
            "group_size": recipe.number("num_generations"),
            "max_tokens": max_tokens,
            "temperature": recipe.number("temperature"),
        },
        "objective": _objective(recipe),
        "train": {
            "steps": steps,
            "epochs": None if steps else epochs,
            "updates_per_batch": updates,
            **_schedule(recipe),
            "betas": [recipe.number("adam_beta1"), recipe.number("adam_beta2")],
            "weight_decay": recipe.number("weight_decay"),
            "max_grad_norm": recipe.number("max_grad_norm") or 1e30,  # 0 turns clipping off in TRL
            "save_every": _period(recipe, "save_steps", recipe.get("save_strategy"), steps),
            "keep_checkpoints": recipe.number("save_total_limit") or None,
            "trackers": [name for name in trackers if name in ("tensorboard", "wandb")] or None,
        },
        "eval": {
            "every": _period(recipe, "eval_steps", recipe.get("eval_strategy", "evaluation_strategy"), steps),
            "samples": recipe.number("num_generations_eval"),
        },
    }


def import_recipe(source: Any, model: str | None, processes: int | None, trl_version: str | None) -> Tables:
    """The config's tables. The notes go to stderr."""
    if processes is not None and processes < 1:
        raise UsageError(f"The number of processes should be at least 1, but is {processes}.")
    recipe = Recipe(source, trl_version)
    if "model" in recipe.unused() or "compute_environment" in recipe.unused():
        raise UsageError("This is no TRL recipe: it should have GRPOConfig's keys, such as num_generations.")
    tables = _without_none(_translate(recipe, model, processes or getattr(source, "world_size", None)))
    note_leftovers(recipe)
    try:
        Config.model_validate(tables)
    except ValidationError as error:
        faults = (f"{key}: {fault}" for key, fault in explain(error, Config).items())
        raise UsageError("\n".join(["The recipe gives a config that is not valid:", *faults])) from None
    order = ["assumed", "missing", "unsupported", "approximated", "added", "ignored"]
    for note in sorted(recipe.notes, key=lambda note: order.index(note.partition(":")[0])):
        print(printable(note), file=sys.stderr)
    return tables

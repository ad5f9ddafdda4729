"""Which rewards a run uses, from its config, its task and the functions passed in Python."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from groupwise.config.schema import Config, RewardConfig
from groupwise.errors import UsageError, suggest
from groupwise.rewards import (
    confidence_reward,
    countdown_reward,
    format_reward,
    gym,
    length_reward,
    math_reward,
)
from groupwise.rewards.last_number import last_number_reward
from groupwise.rewards.reward import Reward
from groupwise.usercode import function_name, is_reference, load_function

Functions: TypeAlias = Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]] | Callable[..., Any]

BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": math_reward,
    "countdown": countdown_reward,
    "format": format_reward,
    "length": length_reward,
    "confidence": confidence_reward,
    "addition": last_number_reward,
}


@dataclass(frozen=True)
class Rewards:
    training: tuple[Reward, ...]
    evaluation: tuple[Reward, ...]  # those, and the metric with weight 0 if it is not among them
    metric: str | None  # the one whose held-out mean is the accuracy

    @property
    def compare_answers(self) -> bool:
        return any(reward.function in (math_reward, confidence_reward) for reward in self.evaluation)


def _by_name(functions: Functions) -> dict[str, Callable[..., Any]]:
    if isinstance(functions, Mapping):
        return dict(functions)
    named: dict[str, Callable[..., Any]] = {}
    for function in [functions] if callable(functions) else functions:
        if not callable(function):
            raise UsageError(f"rewards should be a list of functions, but holds {function!r:.60}.")
        name = function_name(function)
        named[f"{name}_{len(named) + 1}" if name in named else name] = function
    return named


def find_function(reference: str, key: str, task_options: Mapping[str, Any]) -> Callable[..., Any]:
    if reference.startswith(gym.PREFIX):
        return gym.gym_reward(reference.removeprefix(gym.PREFIX), task_options)
    if is_reference(reference):
        return load_function(reference, key)
    if reference not in BUILT_IN:
        raise UsageError(
            f'{key}: there is no built-in reward "{reference}". {suggest(reference, BUILT_IN)} '
            'For your own, write "file.py:name".'
        )
    return BUILT_IN[reference]


def _load(name: str, settings: RewardConfig, config: Config, passed: Callable[..., Any] | None) -> Reward:
    function = passed or find_function(
        settings.function or name, f"rewards.{name}.function", config.task.options
    )
    defaults = {"max_tokens": config.rollout.max_tokens} if function is length_reward else {}
    return Reward(name, function, settings.weight, defaults | settings.parameters)


def _default_metric(rewards: Sequence[Reward], tables: Mapping[str, RewardConfig], grader: str | None) -> str:
    if grader is None and any(reward.function in (math_reward, confidence_reward) for reward in rewards):
        grader = "math"
    if grader is None:
        return rewards[0].name
    alike = (
        reward.name
        for reward in rewards
        if reward.function is BUILT_IN.get(grader) or tables[reward.name].function == grader
    )
    return next(alike, grader)


def select_rewards(
    config: Config, functions: Functions, grader: str | None, columns: Collection[str]
) -> Rewards:
    """A passed function takes its weight and parameters from the config's table of the same name."""
    passed = _by_name(functions)
    tables = config.rewards | {name: RewardConfig() for name in passed if name not in config.rewards}
    if not tables and (grader or "answer" in columns):
        tables = {grader or "math": RewardConfig()}
    if not tables:
        raise UsageError(
            "There is no reward, and the data has no answers. Name their column with task.answer_column, "
            'or add a table such as [rewards.mine] function = "rewards.py:mine".'
        )
    rewards = [_load(name, settings, config, passed.get(name)) for name, settings in tables.items()]
    metric = config.eval.metric or _default_metric(rewards, tables, grader)
    if metric not in (*tables, *BUILT_IN, grader):
        raise UsageError(f'eval.metric: there is no reward "{metric}". {suggest(metric, tables)}')
    if metric not in tables:
        rewards.append(replace(_load(metric, RewardConfig(), config, None), weight=0.0))
    checked = tuple(reward.checked(columns) for reward in rewards)
    return Rewards(checked[: len(tables)], checked, metric)

"""Which rewards a run uses, from its config, its task and the functions passed in Python."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from groupwise.config.schema import Config, RewardConfig
from groupwise.errors import UsageError, suggest
from groupwise.rewards.reward import Reward
from groupwise.usercode import function_name, is_reference, load_function

Functions: TypeAlias = Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]] | Callable[..., Any]

BUILT_IN = {"addition": "groupwise.rewards.last_number:last_number_reward"}


@dataclass(frozen=True)
class Rewards:
    training: tuple[Reward, ...]
    evaluation: tuple[Reward, ...]  # those, and the metric with weight 0 if it is not among them
    metric: str  # the one whose held-out mean is the accuracy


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


def load_reward(name: str, settings: RewardConfig, function: Callable[..., Any] | None = None) -> Reward:
    reference = settings.function or name
    if function is None and not is_reference(reference) and reference not in BUILT_IN:
        raise UsageError(
            f'rewards.{name}: there is no built-in reward "{reference}". {suggest(reference, BUILT_IN)} '
            'For your own, set function = "file.py:name".'
        )
    function = function or load_function(BUILT_IN.get(reference, reference), f"rewards.{name}.function")
    return Reward(name, function, settings.weight, settings.parameters)


def select_rewards(
    config: Config, functions: Functions, grader: str | None, columns: Collection[str]
) -> Rewards:
    """A passed function takes its weight and parameters from the config's table of the same name."""
    passed = _by_name(functions)
    tables = config.rewards | {name: RewardConfig() for name in passed if name not in config.rewards}
    if not tables and grader:
        tables = {grader: RewardConfig()}
    if not tables:
        raise UsageError(
            'There is no reward. Add a table such as [rewards.mine] function = "rewards.py:mine".'
        )
    rewards = tuple(load_reward(name, settings, passed.get(name)) for name, settings in tables.items())
    graders = [name for name, settings in tables.items() if (settings.function or name) == grader]
    metric = config.eval.metric or next(iter(graders), grader) or rewards[0].name
    if metric not in tables and metric not in BUILT_IN:
        raise UsageError(f'eval.metric: there is no reward "{metric}". {suggest(metric, tables)}')
    evaluation = rewards if metric in tables else (*rewards, load_reward(metric, RewardConfig(weight=0)))
    for reward in evaluation:
        reward.check(columns)
    return Rewards(rewards, evaluation, metric)

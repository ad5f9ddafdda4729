"""Held-out evaluation, through the same runner as training."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from groupwise.config.schema import EvalConfig
from groupwise.episodes import Episode, Group, Problem
from groupwise.figures import mean
from groupwise.rewards.confidence import calibration
from groupwise.rewards.reward import TrainerState
from groupwise.rewards.selection import Rewards
from groupwise.rollout.censoring import describe_censored
from groupwise.rollout.runner import Assignment, Conditions, Runner
from groupwise.training.metrics import reward_names

log = logging.getLogger(__name__)


def evaluate(
    runner: Runner,
    problems: Sequence[Problem],
    settings: EvalConfig,
    rewards: Rewards,
    version: int,
    state: TrainerState,
) -> tuple[dict[str, Any], list[Group]]:
    """Every evaluation uses the same random numbers. A censored episode gets one more try."""
    assignments = [Assignment(index, problem, ("eval",)) for index, problem in enumerate(problems)]
    conditions = Conditions(settings.samples, settings.temperature, version, rewards.evaluation, state)
    groups = runner.run(assignments, conditions)
    failed = [assignments[group.id] for group in groups if len(group.scored) < len(group.episodes)]
    for again in runner.run(failed, conditions):
        pairs = zip(groups[again.id].episodes, again.episodes, strict=True)
        groups[again.id] = replace(again, episodes=tuple(new if old.censored else old for old, new in pairs))
    if causes := describe_censored(episode for group in groups for episode in group.episodes):
        log.warning("Held-out episodes were censored twice and are left out of the score: %s.", causes)
    return summarise(groups, rewards.metric, state.global_step), groups


def summarise(groups: Sequence[Group], metric: str | None, step: int) -> dict[str, Any]:
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [episode for episode in episodes if not episode.censored]

    def score(episode: Episode, if_censored: float | None = None) -> float | None:
        return if_censored if episode.censored else episode.rewards.get(metric or "")

    def accuracy(if_censored: float | None) -> float | None:
        return mean(mean(score(episode, if_censored) for episode in group.episodes) for group in groups)

    stated = [
        (item.extra["confidence/stated"], item.extra["confidence/correct"])
        for item in scored
        if "confidence/stated" in item.extra
    ]
    return {
        "step": step,
        "metric": metric,
        "accuracy": accuracy(None),
        "mean_reward": mean(episode.reward for episode in scored),
        "rewards": {
            name: mean(episode.rewards.get(name) for episode in scored) for name in reward_names(episodes)
        },
        "mean_response_tokens": mean(episode.sampled_tokens for episode in scored),
        "truncation_fraction": mean(episode.outcome == "truncated" for episode in scored),
        "problems": len(groups),
        "censored": len(episodes) - len(scored),
        "accuracy_if_censored_wrong": accuracy(0.0),
        "accuracy_if_censored_right": accuracy(1.0),
        **(calibration(stated) if stated else {}),
        "examples": [
            {
                "problem_id": episode.problem.id,
                "sample": episode.sample,
                "reward": episode.reward,
                "score": score(episode),
                "outcome": episode.outcome,
            }
            for episode in episodes
        ],
    }

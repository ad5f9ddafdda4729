"""Where a batch's episodes come from."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from groupwise.episodes import Group, Problem
from groupwise.objective.advantages import with_advantages
from groupwise.rewards.reward import TrainerState
from groupwise.rollout.censoring import CensorWatch, describe_censored
from groupwise.rollout.runner import Assignment, Conditions
from groupwise.training.advice import first_batch_warnings
from groupwise.training.evaluation import evaluate
from groupwise.training.inputs import Inputs
from groupwise.training.metrics import episode_metrics
from groupwise.training.plan import Batch
from groupwise.training.policy import Policy

log = logging.getLogger(__name__)


class Experience(Protocol):
    memory: Any  # what a checkpoint must keep of it, as JSON

    def gather(self, batch: Batch, state: TrainerState) -> dict[int, Sequence[Group]]:
        """The groups of each of the batch's steps, with advantages."""

    def review(self, batch: Batch, steps: Mapping[int, Sequence[Group]]) -> None:
        """Warn or stop, once the episodes are on record."""

    def metrics(self, groups: Sequence[Group], version: int) -> dict[str, float | None]: ...

    def evaluate(
        self, problems: Sequence[Problem], version: int, state: TrainerState
    ) -> tuple[dict[str, Any], list[Group]]: ...


class Rollouts:
    """The policy's own attempts, graded."""

    def __init__(self, inputs: Inputs, policy: Policy) -> None:
        self._inputs, self._config, self._runner = inputs, inputs.config, policy.runner
        self._censoring = CensorWatch(inputs.config.rollout.max_censored)

    @property
    def memory(self) -> Any:
        return [list(counts) for counts in self._censoring.recent]

    @memory.setter
    def memory(self, recent: Any) -> None:
        self._censoring.recent.extend(map(tuple, recent))

    def run(self, assignments: Sequence[Assignment], version: int, state: TrainerState) -> list[Group]:
        rollout, rewards = self._config.rollout, self._inputs.rewards.training
        conditions = Conditions(rollout.group_size, rollout.temperature, version, rewards, state)
        return [
            with_advantages(group, self._config.objective.advantage)
            for group in self._runner.run(assignments, conditions)
        ]

    def gather(self, batch: Batch, state: TrainerState) -> dict[int, Sequence[Group]]:
        slots = [[group] for group in self.run(batch.assignments, batch.index, state)]
        for refill_round in range(1, self._config.rollout.refill + 1):
            tied = [index for index, slot in enumerate(slots) if slot[-1].tied]
            others = [self._inputs.plan.replacement(batch.assignments[index], refill_round) for index in tied]
            for index, group in zip(tied, self.run(others, batch.index, state), strict=True):
                slots[index][-1:] = replace(slots[index][-1], replaced=True), group
        return batch.steps(slots)

    def review(self, batch: Batch, steps: Mapping[int, Sequence[Group]]) -> None:
        groups = [group for members in steps.values() for group in members]
        self._censoring.observe(groups)
        if causes := describe_censored(episode for group in groups for episode in group.episodes):
            log.warning("Censored in batch %d: %s.", batch.index, causes)
        for warning in first_batch_warnings(groups, self._config) if batch.index == 0 else ():
            log.warning("%s", warning)

    def metrics(self, groups: Sequence[Group], version: int) -> dict[str, float | None]:
        refilled = {"refill/replaced_groups": sum(group.replaced for group in groups)}
        return episode_metrics(groups, version) | (refilled if self._config.rollout.refill else {})

    def evaluate(
        self, problems: Sequence[Problem], version: int, state: TrainerState
    ) -> tuple[dict[str, Any], list[Group]]:
        return evaluate(self._runner, problems, self._config.eval, self._inputs.rewards, version, state)

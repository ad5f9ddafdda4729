"""The training loop."""

import logging
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from groupwise.episodes import Group
from groupwise.objective.advantages import with_advantages
from groupwise.rewards.reward import TrainerState
from groupwise.rollout.censoring import CensorWatch, describe_censored
from groupwise.rollout.runner import Conditions
from groupwise.runs.writer import RunWriter
from groupwise.training.advice import first_batch_warnings
from groupwise.training.evaluation import run_evaluation, summarise
from groupwise.training.inputs import Inputs
from groupwise.training.learner import Learner
from groupwise.training.metrics import episode_metrics, total_tokens
from groupwise.training.plan import Batch, Plan
from groupwise.training.policy import Policy
from groupwise.training.progress import Progress

log = logging.getLogger(__name__)

OnStep = Callable[[dict[str, Any]], object]


class Trainer:
    def __init__(
        self, inputs: Inputs, policy: Policy, writer: RunWriter, progress: Progress, on_step: OnStep | None
    ) -> None:
        self._inputs, self._config, self._policy = inputs, inputs.config, policy
        self._writer, self._progress, self._on_step = writer, progress, on_step
        self._learner = Learner(inputs.config, policy.startup.backend, inputs.objective)
        self._censoring = CensorWatch(inputs.config.rollout.max_censored)
        self.plan = Plan(inputs.config, inputs.task.train)
        self.step = self._version = self._tokens = 0

    def run(self) -> None:
        self._progress.begin(self.step, self.plan.steps)
        self._evaluate()
        for batch in map(self.plan.batch, range(self.plan.batches)):
            started = perf_counter()
            steps = self._roll_out(batch)
            sampling_seconds = (perf_counter() - started) / len(steps)
            for step, groups in steps.items():
                self._learn(step, groups, sampling_seconds, weights_published=step == batch.first_step)
            self._version += 1
            self._policy.sampler.publish(self._version)
            if self.plan.is_due(batch, self._config.eval.every):
                self._evaluate()

    def _state(self) -> TrainerState:
        return TrainerState(self.step, self.plan.steps, self.plan.epoch_after(self.step))

    def _roll_out(self, batch: Batch) -> dict[int, Sequence[Group]]:
        """Sample, grade and record a batch. Returns the groups of each of its steps."""
        rollout, rewards = self._config.rollout, self._inputs.rewards.training
        version = max(0, batch.index - rollout.max_lag)
        conditions = Conditions(rollout.group_size, rollout.temperature, version, rewards, self._state())
        graded = self._policy.runner.run(batch.assignments, conditions)
        groups = [with_advantages(group, self._config.objective.advantage) for group in graded]
        steps = batch.steps(groups)
        self._writer.add_rollouts(batch.index, steps)
        self._censoring.observe(groups)
        if causes := describe_censored(episode for group in groups for episode in group.episodes):
            log.warning("Censored in batch %d: %s.", batch.index, causes)
        for warning in first_batch_warnings(groups, self._config) if batch.index == 0 else ():
            log.warning(warning)
        return steps

    def _learn(
        self, step: int, groups: Sequence[Group], sampling_seconds: float, weights_published: bool
    ) -> None:
        started = perf_counter()
        episodes = [episode for group in groups for episode in group.episodes]
        rate = self._config.train.learning_rate
        learned = self._learner.step(episodes, rate, self._version if weights_published else None)
        self.step, self._tokens = step, self._tokens + total_tokens(groups)
        training_seconds = perf_counter() - started
        row = {"step": step} | episode_metrics(groups, self._version) | learned
        row |= {
            "step": step,
            "epoch": self.plan.epoch_after(step),
            "num_tokens": self._tokens,
            "step_time": sampling_seconds + training_seconds,
            "time/sampling": sampling_seconds,
            "time/training": training_seconds,
        }
        self._writer.add_metrics(row)
        self._progress.show_step(row, episodes)
        if self._on_step:
            self._on_step(dict(row))

    def _evaluate(self) -> None:
        problems, rewards = self._inputs.task.held_out, self._inputs.rewards
        if problems:
            runner, settings = self._policy.runner, self._config.eval
            groups = run_evaluation(runner, problems, settings, rewards, self._version, self._state())
            summary = summarise(groups, rewards.metric, self.step)
            self._writer.add_evaluation(summary, groups)
            self._progress.show_evaluation(summary)

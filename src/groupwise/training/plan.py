"""Which problems each batch has, and how a batch is cut into steps: a pure function of the config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from groupwise.config.schema import Config
from groupwise.episodes import Group, Problem
from groupwise.rollout.runner import Assignment
from groupwise.tasks.order import ProblemStream


@dataclass(frozen=True)
class Batch:
    index: int  # from 0
    first_step: int  # from 1
    cuts: Sequence[int]  # where each step's groups start, and the last one's end
    assignments: Sequence[Assignment]

    @property
    def last_step(self) -> int:
        return self.first_step + len(self.cuts) - 2

    def steps(self, groups: Sequence[Group]) -> dict[int, Sequence[Group]]:
        bounds = zip(self.cuts, self.cuts[1:], strict=False)
        return {step: groups[start:end] for step, (start, end) in enumerate(bounds, self.first_step)}


class Plan:
    def __init__(self, config: Config, problems: Sequence[Problem]) -> None:
        self._stream = ProblemStream(problems, config.task.order, config.seed)
        self._prompts, self._updates = config.rollout.prompts, config.train.updates_per_batch
        by_epochs = math.ceil(round((config.train.epochs or 1) * len(problems) / self._prompts, 9))
        self.steps = config.train.steps or max(1, by_epochs) * self._updates
        self.batches = math.ceil(self.steps / self._updates)

    def _problems_before(self, step: int) -> int:
        return step * self._prompts // self._updates

    def epoch_after(self, step: int) -> float:
        return self._problems_before(step) / len(self._stream.problems)

    def batch(self, index: int) -> Batch:
        """The last batch has only the problems of the steps that are left."""
        done = index * self._updates
        positions = [
            self._problems_before(step) for step in range(done, min(done + self._updates, self.steps) + 1)
        ]
        assignments = []
        for position in range(positions[0], positions[-1]):
            problem, epoch = self._stream.at(position)
            assignments.append(Assignment(position, problem, ("train", epoch)))
        return Batch(index, done + 1, [position - positions[0] for position in positions], assignments)

    def is_due(self, batch: Batch, every: int) -> bool:
        """Whether something done `every` so many steps, and at the end, falls in this batch."""
        crossed = every > 0 and batch.last_step // every > (batch.first_step - 1) // every
        return crossed or batch.last_step == self.steps

"""Running the episodes of a batch, for training and evaluation alike.

The calling thread owns the model and drives the sampler. A group is graded on other threads as soon as its
last episode ends, while the rest are still being sampled.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from groupwise.config.schema import Config
from groupwise.episodes import Episode, Group, Outcome, Problem, Turn
from groupwise.model.chat import Chat
from groupwise.randomness import stream_key
from groupwise.rewards.answers.reasoning import opens_reasoning
from groupwise.rewards.reward import Reward, TrainerState
from groupwise.rollout.calls import Caller, Inbox
from groupwise.rollout.grading import Grading
from groupwise.rollout.threads import DaemonPool
from groupwise.sampling.sampler import Completion, Request, Sampler


@dataclass(frozen=True)
class Assignment:
    """One group to run."""

    group: int
    problem: Problem
    labels: tuple[int | str, ...]  # with the problem, they choose its random numbers: phase and epoch


@dataclass(frozen=True)
class Conditions:
    """What the groups of a batch have in common."""

    samples: int
    temperature: float
    version: int
    rewards: Sequence[Reward]
    state: TrainerState


@dataclass
class _Attempts:
    assignment: Assignment
    conditions: Conditions
    prompt_ids: tuple[int, ...]
    in_reasoning: bool
    episodes: dict[int, Episode] = field(default_factory=dict)


@dataclass
class Pending:
    """A batch in flight."""

    groups: list[Group | None]
    missing: int
    futures: list[Future[Group] | Future[Completion]] = field(default_factory=list)


class Runner:
    def __init__(self, config: Config, sampler: Sampler, chat: Chat, context_tokens: int | None) -> None:
        self._config, self._sampler, self._chat = config, sampler, chat
        self._context_tokens = context_tokens or sys.maxsize
        self._inbox = Inbox()
        self._caller = Caller(config.rollout.timeout, self._inbox)
        # One at a time by default: functions written for TRL need not be safe under threads.
        self._graders = DaemonPool(config.rollout.concurrency or 1, "groupwise-grading")

    def run(self, assignments: Sequence[Assignment], conditions: Conditions) -> list[Group]:
        return self.finish(self.start(assignments, conditions))

    def start(self, assignments: Sequence[Assignment], conditions: Conditions) -> Pending:
        pending = Pending([None] * len(assignments), len(assignments))
        for place, assignment in enumerate(assignments):
            text = self._chat.prompt_text(assignment.problem)
            in_reasoning = opens_reasoning(text) or opens_reasoning(assignment.problem.prompt)
            attempts = _Attempts(assignment, conditions, self._chat.encode(text), in_reasoning)
            for sample in range(conditions.samples):
                future = self._sampler.submit(self._request(attempts, sample))
                future.add_done_callback(partial(self._sampled, pending, place, attempts, sample))
                pending.futures.append(future)
        return pending

    def finish(self, pending: Pending) -> list[Group]:
        try:
            while pending.missing:
                if not self._inbox.empty() or not self._sampler.step():
                    self._inbox.get()()
        finally:
            for future in pending.futures:
                future.cancel()
        return [group for group in pending.groups if group]

    def close(self) -> None:
        self._caller.close()
        self._graders.close()

    def _request(self, attempts: _Attempts, sample: int, turn: int = 0) -> Request:
        assignment, rollout = attempts.assignment, self._config.rollout
        return Request(
            prompt=attempts.prompt_ids,
            max_tokens=min(rollout.max_tokens, self._context_tokens - len(attempts.prompt_ids)),
            temperature=attempts.conditions.temperature,
            key=stream_key(self._config.seed, *assignment.labels, assignment.problem.id, sample, turn),
            version=attempts.conditions.version,
            stop=rollout.stop,
        )

    def _sampled(
        self, pending: Pending, place: int, attempts: _Attempts, sample: int, future: Future[Completion]
    ) -> None:
        # Through the inbox, because a future swallows what its callbacks raise.
        if not future.cancelled():
            self._inbox.put(lambda: self._add_episode(pending, place, attempts, sample, future.result()))

    def _add_episode(
        self, pending: Pending, place: int, attempts: _Attempts, sample: int, reply: Completion
    ) -> None:
        problem, conditions = attempts.assignment.problem, attempts.conditions
        turn = Turn(attempts.prompt_ids, reply.ids, reply.logprobs, reply.version, entropy=reply.entropy)
        messages = *self._chat.messages(problem), {"role": "assistant", "content": reply.text}
        outcome: Outcome = "truncated" if reply.truncated else "completed"
        attempts.episodes[sample] = Episode(
            problem, sample, (turn,), messages, outcome, in_reasoning=attempts.in_reasoning
        )
        if len(attempts.episodes) < conditions.samples:
            return
        group = Group(
            attempts.assignment.group, tuple(episode for _, episode in sorted(attempts.episodes.items()))
        )
        grading = Grading(self._caller, conditions.state, self._config.rollout.on_error == "stop")
        graded = self._graders.submit(partial(grading.grade, group, conditions.rewards))
        pending.futures.append(graded)

        def deliver() -> None:
            pending.groups[place] = graded.result()
            pending.missing -= 1

        graded.add_done_callback(lambda _: None if graded.cancelled() else self._inbox.put(deliver))

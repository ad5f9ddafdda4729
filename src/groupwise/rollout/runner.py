"""Running the episodes of batches, for training and evaluation alike.

The calling thread owns the model and drives the sampler. Episode functions run on other threads, and a group
is graded there as soon as its last episode ends, so both go on while the learner works.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from queue import Empty
from time import monotonic
from typing import Any, NoReturn

from groupwise.clock import Clock
from groupwise.config.schema import Config
from groupwise.episodes import Episode, Group
from groupwise.model.chat import Chat
from groupwise.outside.models import Outside
from groupwise.rewards.answers.reasoning import opens_reasoning
from groupwise.rewards.judge import Judge
from groupwise.rollout.assignment import Assignment, Attempt, Conditions
from groupwise.rollout.calls import Caller, Inbox
from groupwise.rollout.grading import Grading
from groupwise.rollout.handle import Services
from groupwise.rollout.judging import request_ruling
from groupwise.rollout.playing import allow_open_files, play_episode
from groupwise.rollout.watchdog import Watchdog
from groupwise.runs.episode_table import EPISODES
from groupwise.sampling.sampler import Completion, Request, Sampler
from groupwise.threads import DaemonPool, wait_for_user_code

_EPISODES_AT_ONCE = 128
# Turns that come within this time of one another are sampled together, up to the longer time.
_LULL_SECONDS, _GATHERING_SECONDS = 0.005, 0.2
_CLEAN_UP_SECONDS = 3


@dataclass
class Pending:
    """A batch in flight."""

    groups: list[Group | None]

    @property
    def is_done(self) -> bool:
        return all(self.groups)


@dataclass
class _Members:
    """A group in flight."""

    assignment: Assignment
    conditions: Conditions
    deliver: Callable[[Group], None]
    episodes: dict[int, Episode] = field(default_factory=dict)

    @property
    def samples(self) -> Sequence[int]:
        return self.assignment.only or range(self.conditions.samples)


def _raise(error: BaseException) -> NoReturn:
    raise error


class Runner:
    def __init__(
        self, config: Config, sampler: Sampler, chat: Chat, context_tokens: int, folder: Path
    ) -> None:
        """`folder` takes the ledger and the episodes' files."""
        self._config, self._sampler, self._folder, settings = config, sampler, folder, config.rollout
        self._inbox, self._watchdog = Inbox(), Watchdog(settings.watchdog_seconds)
        self._caller = Caller(self._inbox, self._watchdog)
        self.outside = Outside(config.outside, folder, self._fail)
        self._services = Services(config, sampler, chat, context_tokens, self.outside, self._notify)
        self._players = DaemonPool(settings.concurrency or _EPISODES_AT_ONCE, "groupwise-episodes")
        # One at a time by default: functions written for TRL need not be safe under threads.
        self._graders = DaemonPool(settings.concurrency or 1, "groupwise-grading")
        self._lock, self._open = threading.Lock(), set[Future[Any]]()
        self._plays = False

    def run(self, assignments: Sequence[Assignment], conditions: Conditions) -> list[Group]:
        return self.finish(self.start(assignments, conditions))

    def start(self, assignments: Sequence[Assignment], conditions: Conditions) -> Pending:
        pending = Pending([None] * len(assignments))
        for place, assignment in enumerate(assignments):
            members = _Members(assignment, conditions, partial(pending.groups.__setitem__, place))
            (self._start_episodes if conditions.episode else self._start_replies)(members)
        return pending

    def grade(self, group: Group, conditions: Conditions) -> list[Group]:
        """For episodes that have been run already."""
        pending = Pending([None])
        assignment = Assignment(group.id, group.problem, ())
        self._grade(group, _Members(assignment, conditions, partial(pending.groups.__setitem__, 0)))
        return self.finish(pending)

    def finish(self, pending: Pending) -> list[Group]:
        """It also leaves the sampler idle, so that other batches' episodes have replies to go on with."""
        with self._watchdog.awake():
            self._gather()
            while True:
                while not self._inbox.empty():
                    self._inbox.get()()
                if self._sampler.step():
                    self._watchdog.tick()
                elif pending.is_done:
                    return [group for group in pending.groups if group]
                else:
                    self._inbox.get()()
                    self._gather()

    def close(self) -> None:
        """Episodes in flight are cancelled, and get a moment to clean up."""
        for future in list(self._open):
            future.cancel()
        self._caller.close()
        self.outside.close()
        if self._plays:
            wait_for_user_code(_CLEAN_UP_SECONDS)

    def _gather(self) -> None:
        started = monotonic()
        with suppress(Empty):
            while self._plays and monotonic() - started < _GATHERING_SECONDS:
                self._inbox.get(timeout=_LULL_SECONDS)()

    def _notify(self) -> None:
        self._watchdog.tick()
        self._inbox.put(lambda: None)

    def _fail(self, error: BaseException) -> None:
        self._inbox.put(partial(_raise, error))

    def _then(self, future: Future[Any], use: Callable[[Any], None]) -> None:
        def ended(_: object) -> None:
            self._open.discard(future)
            try:
                if not future.cancelled():
                    use(future.result())
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a future swallows what its callbacks raise
                self._fail(error)

        self._open.add(future)
        future.add_done_callback(ended)

    def _start_episodes(self, members: _Members) -> None:
        if not self._plays:
            self._plays = True
            allow_open_files()
        assignment, conditions = members.assignment, members.conditions
        for sample in members.samples:
            folder = self._folder / EPISODES / conditions.phase / f"{assignment.group}-{sample}"
            attempt = Attempt(assignment, conditions, sample)
            played = self._players.submit(play_episode, self._services, self._caller, attempt, folder)
            self._then(played, partial(self._add, members))

    def _start_replies(self, members: _Members) -> None:
        """An episode of one turn needs no thread, and so comes to the sampler in a fixed order."""
        chat, settings, conditions = self._services.chat, self._config.rollout, members.conditions
        problem = members.assignment.problem
        text = chat.prompt_text(problem)
        prompt, in_reasoning = chat.encode(text), opens_reasoning(text) or opens_reasoning(problem.prompt)
        limit = min(settings.max_tokens, self._services.context_tokens - len(prompt))

        def add(sample: int, reply: Completion) -> None:
            messages = *chat.messages(problem), {"role": "assistant", "content": reply.text}
            episode = Episode(
                problem, sample, (reply.turn(prompt),), messages, "completed", in_reasoning=in_reasoning
            )
            self._add(members, replace(episode, outcome="truncated") if reply.truncated else episode)

        for sample in members.samples:
            key = Attempt(members.assignment, conditions, sample).key(self._config.seed, 0)
            request = Request(prompt, limit, conditions.temperature, key, conditions.version, settings.stop)
            self._then(self._sampler.submit(request), partial(add, sample))

    def _add(self, members: _Members, episode: Episode) -> None:
        with self._lock:
            members.episodes[episode.sample] = episode
            if len(members.episodes) < len(members.samples):
                return
        self._grade(
            Group(members.assignment.group, tuple(item for _, item in sorted(members.episodes.items()))),
            members,
        )

    def _grade(self, group: Group, members: _Members) -> None:
        assignment, conditions = members.assignment, members.conditions
        timeout = conditions.timeout or self._config.rollout.timeout
        # Judges start now, so that they do not wait for a grading thread.
        rulings = {
            (reward.name, episode.sample): request_ruling(
                reward.function,
                episode,
                Attempt(assignment, conditions, episode.sample),
                Clock(timeout),
                self.outside,
                self._watchdog,
            )
            for reward in conditions.rewards
            if isinstance(reward.function, Judge)
            for episode in group.scored
            if reward.name not in episode.returned
        }
        stops = self._config.rollout.on_error == "stop"
        grading = Grading(self._caller, conditions.state, stops, timeout, conditions.metric, rulings)
        graded = self._graders.submit(
            lambda: _without_empty_folders(grading.grade(group, conditions.rewards))
        )
        # Through the inbox, so that it cannot overtake a failure, such as a budget that refused a request.
        self._then(graded, lambda result: self._inbox.put(partial(members.deliver, result)))


def _without_empty_folders(group: Group) -> Group:
    episodes = list(group.episodes)
    for index, episode in enumerate(episodes):
        with suppress(OSError):
            if episode.folder and episode.reason != "timeout":  # whose code may still be cleaning up
                episode.folder.rmdir()
                episodes[index] = replace(episode, folder=None)
    return replace(group, episodes=tuple(episodes))

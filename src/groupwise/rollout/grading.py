"""Grading a group: each reward once, and episode by episode if that fails, to find the culprits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from groupwise.episodes import Episode, Group
from groupwise.errors import RunError, first_line
from groupwise.rewards.reward import Notes, Reward, TrainerState
from groupwise.rollout.calls import Caller
from groupwise.rollout.censoring import censor_reason
from groupwise.terminal import excerpt

Score = float | BaseException | None


@dataclass
class Grading:
    """The grading of one group."""

    caller: Caller
    state: TrainerState
    stops_on_error: bool
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def grade(self, group: Group, rewards: Sequence[Reward]) -> Group:
        episodes = list(group.episodes)
        for reward in rewards:
            living = [index for index, episode in enumerate(episodes) if not episode.censored]
            graded = self._apply(reward, [episodes[index] for index in living]) if living else []
            for index, episode in zip(living, graded, strict=True):
                episodes[index] = episode
        totalled = tuple(episode if episode.censored else _totalled(episode, rewards) for episode in episodes)
        return Group(group.id, totalled, tuple(self.metrics))

    def _call(self, reward: Reward, episodes: Sequence[Episode]) -> list[tuple[Episode, Score]]:
        """Each episode, with what the call logged about it, and its score or the call's failure."""
        notes = Notes()
        arguments = reward.arguments(episodes, self.state, notes)
        try:
            result = self.caller.call(reward.name, lambda: reward.function(**arguments))
        except KeyboardInterrupt:
            raise
        except BaseException as failure:
            return [(episode, failure) for episode in episodes]
        self.metrics += notes.metrics
        columns = {name: values for name, values in notes.columns.items() if len(values) == len(episodes)}
        noted = [
            replace(
                episode, extra={**episode.extra, **{name: values[index] for name, values in columns.items()}}
            )
            for index, episode in enumerate(episodes)
        ]
        return list(zip(noted, reward.read(result, len(episodes)), strict=True))

    def _apply(self, reward: Reward, episodes: Sequence[Episode]) -> list[Episode]:
        results = together = self._call(reward, episodes)
        if isinstance(together[0][1], BaseException) and len(episodes) > 1:
            results = [self._call(reward, [episode])[0] for episode in episodes]
        # A bug that only the whole group shows is a bug all the same.
        for episode, score in [*results, together[0]]:
            if self.stops_on_error and isinstance(score, BaseException) and censor_reason(score) == "error":
                raise RunError(
                    f'The reward "{reward.name}" raised {type(score).__name__}: {first_line(score)}\n'
                    f"  problem {episode.problem.id}, sample {episode.sample}\n"
                    + "".join(
                        f"  {turn['role']}: {excerpt(turn['content'], 400)}\n" for turn in episode.messages
                    )
                    + 'Mend it, or set rollout.on_error = "censor" to leave such episodes out.'
                ) from score
        applies = any(isinstance(score, float) for _, score in results)
        return [_scored(episode, reward.name, score, applies) for episode, score in results]


def _scored(episode: Episode, name: str, score: Score, applies: bool) -> Episode:
    if isinstance(score, BaseException):
        return episode.censor(censor_reason(score), f"{name}: {type(score).__name__}: {first_line(score)}")
    if applies and (score is None or not math.isfinite(score)):
        return episode.censor("unscored", f"{name} returned {score}")
    return replace(episode, rewards={**episode.rewards, name: score})


def _totalled(episode: Episode, rewards: Sequence[Reward]) -> Episode:
    parts = [
        reward.weight * score for reward in rewards if (score := episode.rewards[reward.name]) is not None
    ]
    if not parts:
        return episode.censor("unscored", "every reward returned None")
    total = sum(parts)
    return replace(episode, reward=total) if math.isfinite(total) else episode.censor("unscored", "overflow")

"""Which failures are not the policy's, how many of them a run tolerates, and whether they bias it."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from statistics import fmean

from groupwise.clock import DeadlineError
from groupwise.episodes import CensorReason, Episode, Group
from groupwise.errors import Censored, RunError, Truncated, first_line
from groupwise.rewards.judge import VerdictError
from groupwise.terminal import excerpt

# A server's failure, as httpx, aiohttp, boto and the OpenAI and Anthropic clients name it.
_SERVER_FAILURES = {
    "TransportError",
    "HTTPStatusError",
    "APIConnectionError",
    "RateLimitError",
    "InternalServerError",
    "OverloadedError",
    "ClientError",
    "HTTPClientError",
    "EndpointConnectionError",
}
_BATCHES_WATCHED = 4
_LENGTHS_WATCHED = 2048
_SHOWN_MESSAGES = 6


def leaves(error: BaseException) -> list[BaseException]:
    """A task group wraps what its tasks raise."""
    is_group = isinstance(error, BaseExceptionGroup)
    return [leaf for inner in error.exceptions for leaf in leaves(inner)] if is_group else [error]  # type: ignore[attr-defined]


def main_cause(error: BaseException) -> BaseException:
    """A bug, if there is one among them."""
    failures = [leaf for leaf in leaves(error) if not isinstance(leaf, Truncated)] or [error]
    return next((leaf for leaf in failures if censor_reason(leaf) == "error"), failures[0])


def censor_reason(error: BaseException) -> CensorReason:
    """`error` means a bug in users' code."""
    if isinstance(error, DeadlineError):
        return "timeout"
    if isinstance(error, Censored):
        return "declared"
    if isinstance(error, VerdictError):
        return "judge"
    if isinstance(error, OSError) or any(kind.__name__ in _SERVER_FAILURES for kind in type(error).__mro__):
        return "infrastructure"
    return "error"


def bug_report(culprit: str, error: BaseException, episode: Episode) -> RunError:
    shown = episode.messages[-_SHOWN_MESSAGES:]
    return RunError(
        f"{culprit} raised {type(error).__name__}: {first_line(error)}\n"
        f"  problem {episode.problem.id}, sample {episode.sample}\n"
        + "".join(f"  {message['role']}: {excerpt(message['content'], 400)}\n" for message in shown)
        + 'Mend it, or set rollout.on_error = "censor" to leave such episodes out.'
    )


def describe_censored(episodes: Iterable[Episode]) -> str:
    """The count of each reason, with one example."""
    censored = [episode for episode in episodes if episode.censored]
    examples = {episode.reason: episode.details for episode in censored}
    counts = Counter(episode.reason for episode in censored)
    return "; ".join(f"{count} {reason} ({examples[reason]})" for reason, count in counts.most_common())


class CensorWatch:
    """Stops a run that loses too many episodes. It looks at a few batches, so that one bad one can pass."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.recent: deque[tuple[int, int]] = deque(maxlen=_BATCHES_WATCHED)  # censored, all

    def observe(self, groups: Sequence[Group]) -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        self.recent.append((sum(episode.censored for episode in episodes), len(episodes)))
        censored, total = map(sum, zip(*self.recent, strict=True))
        if censored > self._limit * total:
            raise RunError(
                f"{censored} of the last {total} episodes were censored, above rollout.max_censored = "
                f"{self._limit:g}. In the last batch: {describe_censored(episodes)}."
            )


class LengthWatch:
    """Notices when censoring takes long episodes above all, which hides from training what they do."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, bool]] = deque(maxlen=_LENGTHS_WATCHED)
        self._looks, self._has_warned = 0, False

    def warning(self, episodes: Sequence[Episode]) -> str | None:
        """At most once. A censored episode's length is what it had reached, which errs towards silence."""
        self._recent.extend((episode.sampled_tokens, episode.censored) for episode in episodes)
        lost, kept = (
            [length for length, censored in self._recent if censored == side] for side in (True, False)
        )
        if (
            self._has_warned
            or not any(episode.censored for episode in episodes)
            or min(len(lost), len(kept)) < 3
        ):
            return None
        from scipy.stats import mannwhitneyu

        self._looks += 1
        # These levels add up to 2%, however often it looks.
        if not mannwhitneyu(lost, kept, alternative="greater").pvalue < 0.02 / (
            self._looks * (self._looks + 1)
        ):
            return None
        self._has_warned = True
        return (
            "Long episodes are censored more often than short ones: the censored had sampled "
            f"{fmean(lost):,.0f} tokens on average, and the others {fmean(kept):,.0f}. Training does not "
            "see how long ones end, so it is biased. Raise rollout.timeout, or mend what fails."
        )

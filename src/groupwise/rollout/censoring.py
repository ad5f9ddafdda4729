"""Which failures are not the policy's, and how many of them a run tolerates."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence

from groupwise.episodes import CensorReason, Episode, Group
from groupwise.errors import Censored, RunError
from groupwise.rollout.threads import DeadlineError

# A server's failure, as httpx and the OpenAI and Anthropic clients name it. None of them is an OSError.
_SERVER_FAILURES = {
    "TransportError",
    "HTTPStatusError",
    "APIConnectionError",
    "RateLimitError",
    "InternalServerError",
}
_BATCHES_WATCHED = 4


def censor_reason(error: BaseException) -> CensorReason:
    """`error` means a bug in users' code."""
    if isinstance(error, DeadlineError):
        return "timeout"
    if isinstance(error, Censored):
        return "declared"
    if isinstance(error, OSError) or any(kind.__name__ in _SERVER_FAILURES for kind in type(error).__mro__):
        return "infrastructure"
    return "error"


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

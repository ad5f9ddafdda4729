"""What one token counts for in a step."""

from collections.abc import Sequence


def token_shares(kind: str, lengths: Sequence[int], max_tokens: int) -> list[float]:
    """For each episode, the share of each of its tokens. `lengths` covers every episode of the step."""
    if kind == "sequence":
        return [1 / (length * len(lengths)) for length in lengths]
    total = sum(lengths) if kind == "token" else len(lengths) * max_tokens
    return [1 / total for _ in lengths]

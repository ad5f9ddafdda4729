"""Keeping API keys out of all that is shown or written."""

# Local servers take a placeholder such as "none", and hiding that would mangle ordinary text.
_SHORTEST_SECRET = 8

_known: set[str] = set()


def hide(secret: str) -> None:
    if len(secret) >= _SHORTEST_SECRET:
        _known.add(secret)


def redacted(text: str) -> str:
    for secret in tuple(_known):
        text = text.replace(secret, "[hidden]")
    return text

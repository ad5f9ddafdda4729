"""Telling a reply's reasoning from what it finally says."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\n]{1,40}[|\uff5c]>|</?s>|<(?:eos|pad|end_of_turn)>")
_TAG = re.compile(r"<(/?)(?:think|thinking|reasoning)>", re.IGNORECASE)
_OPEN_AT_END = re.compile(r"<(?:think|thinking|reasoning)>$", re.IGNORECASE)


def text_of(value: Any) -> str:
    """A string, or the content of a chat's last message."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        value = value[-1] if value else ""
    if isinstance(value, Mapping):
        value = value.get("content")
    if isinstance(value, list):
        return "".join(str(part.get("text") or "") for part in value if isinstance(part, Mapping))
    return "" if value is None else str(value)


def without_special_tokens(text: str) -> str:
    return _SPECIAL_TOKEN.sub("\n", text)


def opens_reasoning(prompt: Any) -> bool:
    """Whether the reply to this prompt starts inside the reasoning."""
    last = prompt[-1] if isinstance(prompt, list) and prompt else None
    if isinstance(last, Mapping) and last.get("role") == "assistant":  # the start of the reply is given
        return outside_reasoning(text_of(last), False) is None
    return bool(_OPEN_AT_END.search(text_of(prompt).rstrip()[-16:]))


def outside_reasoning(text: str, inside: bool) -> str | None:
    """The text without its reasoning, or None if that never ends. `inside` is where the text starts."""
    parts: list[str] = []
    start = 0
    for tag in _TAG.finditer(text):
        if tag[1] and not inside:  # it closes what a prompt opened
            parts.clear()
        elif not inside:
            parts.append(text[start : tag.start()])
        inside, start = not tag[1], tag.end()
    return None if inside else "\n".join([*parts, text[start:]])


def split_reasoning(text: str, inside: bool) -> tuple[str, str]:
    """The reasoning that a reply starts with, and what it says after that."""
    if not inside and not text.lstrip().startswith("<think>"):
        return "", text
    thought, _, said = text.partition("</think>")
    return thought.lstrip().removeprefix("<think>").strip(), said.lstrip()

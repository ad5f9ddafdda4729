"""What counts as a prompt: a string, or a chat of text messages."""

from collections.abc import Mapping
from typing import Any

from groupwise.episodes import Message

_MEDIA_COLUMNS = frozenset({"image", "images", "video", "videos", "audio", "audios", "pixel_values"})
_TEXT_ONLY = "groupwise trains on text only, not on vision or audio input"


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise ValueError("a message's content should be a string")
    for part in content:
        if part.get("type", "text") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"a message has a part of type {part.get('type')!r}; {_TEXT_ONLY}")
    return "".join(part["text"] for part in content)


def _message(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError('each message should look like {"role": "user", "content": "..."}')
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": _text(present.get("content", "" if "tool_calls" in present else None))}


def read_prompt(value: Any) -> str | list[Message]:
    """The prompt in its plain form. Raises `ValueError` with the reason if the value is none."""
    if isinstance(value, list | tuple) and value:
        return [_message(message) for message in value]
    if value is None or (isinstance(value, str | list) and not (value and str(value).strip())):
        raise ValueError("the prompt is empty")
    if not isinstance(value, str):
        raise ValueError(f"the prompt should be a string or a list of messages, but is {value!r:.60}")
    return value


def refuse_media(row: Mapping[str, Any]) -> None:
    for column, value in row.items():
        if column.lower() in _MEDIA_COLUMNS and not (
            value is None or (isinstance(value, str | list) and not value)
        ):
            raise ValueError(f'the column "{column}" holds images or other media; {_TEXT_ONLY}')

"""The grader of the `addition` task."""

import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def _is_right(completion: Any, answer: Any) -> bool:
    numbers = _NUMBER.findall(completion if isinstance(completion, str) else completion[-1]["content"])
    try:
        return bool(numbers) and Decimal(numbers[-1].replace(",", "")) == Decimal(str(answer))
    except InvalidOperation:
        return False


def last_number_reward(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """1 if the last number in the completion is the answer, else 0."""
    return [float(_is_right(*pair)) for pair in zip(completions, answer, strict=True)]

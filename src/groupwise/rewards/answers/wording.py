"""The words around a value: units, scales such as "million", and those that take the value back."""

import re
from dataclasses import dataclass

from groupwise.rewards.answers.notation import WORDS_CLOSE, WORDS_OPEN

_UNITS = {
    spelling: names.split()[0]
    for names in [
        "mm millimeter millimetre",
        "cm centimeter centimetre",
        "m meter metre",
        "km kilometer kilometre",
        "in inch inches",
        "ft foot feet",
        "yd yard",
        "mi mile",
        "mg milligram",
        "g gram",
        "kg kilogram",
        "lb pound",
        "oz ounce",
        "ml milliliter millilitre",
        "l liter litre",
        "s second",
        "min minute",
        "h hr hour",
        "day",
        "week",
        "month",
        "year",
        "cent",
        "dollar usd",
        "deg degree",
        "rad radian",
        "mph",
    ]
    for name in names.split()
    for spelling in ([name, f"{name}s"] if len(name) > 1 else [name])
}
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_SHORT_WORDS = "a i am an as at be by do he if is it me my no of on or pm so sq to up us we"
_ENGLISH = frozenset(_SHORT_WORDS.split())

_WORD = re.compile(
    rf"{WORDS_OPEN}(?P<marked>[^{WORDS_CLOSE}]*){WORDS_CLOSE}(?:\s*\^\s*\{{?[23]\}}?)?"
    r"|\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|(?P<letters>[^\W\d_]+(?:['.][^\W\d_]+)*)(?P<power>\^\{?[23]\}?)?"
)
_SENTENCE_END = re.compile(
    r"(?<!\bsq)(?<!\bMr)(?<!\bMs)(?<!\bMrs)(?<!\bDr)[.!?] (?=[A-Z])|\. (?=[a-z]{2})"
    r"|\u3002| ?\u2014| - (?=[a-z]{3})"
    r"|(?<=[\w%]) \((?=[^()]*(?:(?<![\\a-z])[a-z]{3}|=)[^()]*\)$)"
    r"|[,;]? (?:because|since|which|as)\b|(?<=\d) (?=[A-Z][a-z]+ )"
    r"|(?:(?<=^[Yy]es)|(?<=^[Nn]o)), (?!or\b|but\b|maybe\b|no\b|yes\b)"
)
_DOUBT = re.compile(
    rf"(?:\bor\b|\b(?:maybe|perhaps|possibly|be)\b)[ ,{WORDS_CLOSE}]*(?:maybe |perhaps )?[-\d\\]",
    re.IGNORECASE,
)
_TAKES_BACK = re.compile(
    r"(?:\bnot|n't|\bnever|\bexcept|\bthan|\bat (?:least|most)|\b(?:over|under|above|below|twice|half|root)"
    r"|\b(?:half|third|quarter|root|square|cube|multiple|factor) of)(?: (?:be|equal|to))*\W*$",
    re.IGNORECASE,
)
_CHANGES = re.compile(
    r"\W*(?:or|and a|plus|minus|squared|cubed|factorial"
    r"|halves|thirds?|fourths?|fifths?|tenths?|hundredths?|pi|k"
    r"|is (?:not|wrong|incorrect))\b",
    re.IGNORECASE,
)
_CONNECTS = re.compile(r"[\s,]*(?:and|or)[\s,]*", re.IGNORECASE)


@dataclass(frozen=True)
class Quantity:
    """What an answer says, without its words. `text` is empty if it has nothing else, or no single value."""

    text: str
    words: str  # all of the answer, for answers such as "even"
    unit: str | None = None
    percent: bool = False
    hedged: bool = False


def _is_word(match: re.Match[str], has_prose: bool) -> bool:
    """Whether letters are language, and no product of variables."""
    if (letters := match["letters"]) is None:
        return match["marked"] is not None
    word, before = letters.lower(), match.string[: match.start()]
    if len(word) == 1 and word.isascii():
        ends = not match.string[match.end() :].strip(" .") or match.string.startswith("/", match.end())
        is_unit = letters in "mgshLNJWVKCF" and ends and re.search(r"(?:[\d\u27e7] |[a-z]/)$", before[-2:])
        return bool(
            is_unit or (has_prose and word in "ai" and re.match(r" [a-z]{2}", match.string[match.end() :]))
        )
    if word in _UNITS or (word in ("st", "nd", "rd", "th") and before[-1:].isdigit()):
        return True
    if match["power"] or (before[-1:].isdigit() and len(word) < 4 and word.isascii()):
        return False
    is_run = word in "abcdefghijklmnopqrstuvwxyz"
    return (
        word in _ENGLISH
        or not word.isascii()
        or (len(word) > 2 and not is_run and bool(re.search("[aeiouy]", word)))
    )


def _pieces(text: str) -> tuple[list[str], list[str]]:
    """The values, and the words before, between and after them."""
    has_prose = bool(re.search(r"(?<![\\a-z])[a-z]{3}", text))
    values, words, position = list[str](), [""], 0
    for match in [*(found for found in _WORD.finditer(text) if _is_word(found, has_prose)), None]:
        between = text[position : match.start() if match else None]
        if re.search(r"[^\W_]", between):
            values.append(between.strip(" ,:;"))
            words.append("")
        if match:
            words[-1] += f" {match['marked'] or match['letters'] or ''}"
            position = match.end()
    return values, words


def read_quantity(text: str) -> Quantity:
    """`text` is in plain notation."""
    if end := _SENTENCE_END.search(text, 1):
        if _DOUBT.search(text, end.start(), end.end() + 40) and re.match(
            r"\W*(?:or|but|maybe|perhaps|it)\b", text[end.start() :], re.IGNORECASE
        ):
            return Quantity("", text, hedged=True)
        text = text[: end.start()]
    whole = re.sub(rf"[\s{WORDS_OPEN}{WORDS_CLOSE}\"'!]", "", text).casefold()
    values, words = _pieces(text)
    if not values or _TAKES_BACK.search(words[0]) or _CHANGES.match(words[-1]):
        return Quantity("", whole, hedged=bool(values) and words[-1].lower().startswith(" or"))
    if len(values) > 1:
        # "3 cm, 4 cm" and "1 or 2" are lists. "3 hours 20 minutes" is no single value.
        joins = [
            " ".join(word for word in between.split() if word.lower() not in _UNITS)
            for between in words[1:-1]
        ]
        if values[0].endswith("(") and _DOUBT.search(text):  # "5 (or 6)"
            return Quantity("", whole, hedged=True)
        separated = text.count(",") >= len(values) - 1
        if all(_CONNECTS.fullmatch(join) or (separated and not join) for join in joins):
            return Quantity(", ".join(values), whole)
        if all(value.startswith("=") or "=" in value for value in values[-1:]) and not _DOUBT.search(text):
            return Quantity(values[-1].rpartition("=")[2].strip(), whole)  # "9 eggs * 2 = 18"
        if len(set(values)) > 1:
            return Quantity("", whole, hedged=bool(_DOUBT.search(text)))
    value, after = values[0], words[-1].lower().split()
    if words[0].strip():
        value = value.removeprefix("=").strip()
    if value.count("(") > value.count(")") and value.endswith("("):  # "18 (dollars)"
        value = value[:-1].strip()
    percent = value.endswith("%") or after[:1] == ["percent"] or after[:2] == ["per", "cent"]
    value = value.removesuffix("%").strip()
    while after and after[0].removesuffix("s") in _SCALES:
        value += f"*{_SCALES[after.pop(0).removesuffix('s')]}"
    if words[0].lower().endswith((" negative", " minus")):
        value = f"-{value}"
    # "in" is an inch only where it stands alone.
    unit = _UNITS.get(after[0]) if after and (after[0] != "in" or len(after) == 1) else None
    return Quantity(value, whole, unit, percent)

"""A page as a list of blocks. It has no script and loads nothing, so it opens offline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import TypeAlias

import jinja2

from groupwise.terminal import printable

_COLDEST = 1e-4


@dataclass(frozen=True)
class Heading:
    text: str
    level: int


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    heat: Sequence[Sequence[float | None]] | None = None  # of each cell, as a share


@dataclass(frozen=True)
class Chart:
    title: str
    svg_base64: str


@dataclass(frozen=True)
class Charts:
    charts: Sequence[Chart]
    wide: bool = False


Block: TypeAlias = Heading | Paragraph | Notice | Table | Charts


def _opacity(share: float) -> str:
    """On a log scale, because small shares differ by orders of magnitude."""
    return f"{0.7 * (1 - math.log(min(1, max(share, _COLDEST))) / math.log(_COLDEST)):.2f}"


def render(title: str, blocks: Sequence[Block]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(
        files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    )
    return printable(
        template.render(
            title=title, blocks=[(type(block).__name__, block) for block in blocks], opacity=_opacity
        )
    )

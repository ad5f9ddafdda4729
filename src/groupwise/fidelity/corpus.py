"""A corpus, tokenised once and cut into windows."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from groupwise.episodes import Problem
from groupwise.errors import UsageError
from groupwise.model.chat import Chat
from groupwise.runs.run import Run
from groupwise.tasks.columns import CHAT_COLUMNS, PROMPT_COLUMNS, plain_name
from groupwise.tasks.data.files import SUFFIXES, decode, read_file, refuse_other_formats
from groupwise.tasks.prompts import read_prompt

log = logging.getLogger(__name__)

USUAL_WINDOWS = 24

_COLUMNS = ("text", *CHAT_COLUMNS, "content", *PROMPT_COLUMNS)
_BYTES_A_TOKEN = 8  # a first guess
_CUT_TOKENS = 64  # those next to a cut may not be the whole text's


def _text_tokens(path: Path, chat: Chat, wanted: int) -> tuple[int, ...]:
    """Only as much of the file is read as is needed."""
    size = _BYTES_A_TOKEN * 4 * (wanted // 4 + _CUT_TOKENS)
    while True:
        with path.open("rb") as file:
            raw, is_all = file.read(size), not file.read(1)
        refuse_other_formats(raw, str(path))
        # The cut may fall inside a character.
        for spare in (0,) if is_all else (0, 1, 2, 3):
            try:
                text = decode(raw[: len(raw) - spare], str(path))
                break
            except UsageError:
                if is_all or spare == 3:
                    raise
        tokens = chat.encode(text)
        if is_all or len(tokens) >= wanted + _CUT_TOKENS:
            return tokens
        size *= 4


def _row_tokens(path: Path, chat: Chat) -> Iterator[tuple[int, ...]]:
    table = read_file(path, _COLUMNS)
    present = {plain_name(column): column for column in table.columns()}
    if not (column := next((present[name] for name in _COLUMNS if name in present), None)):
        raise UsageError(f'{path} needs a column "text" or "messages".')
    log.info('%s: reading "%s".', path, column)
    for row, place in zip(table.rows, table.places, strict=True):
        if not row.get(column) or not str(row[column]).strip():
            continue
        try:
            content = read_prompt(row[column])
        except ValueError as error:
            raise UsageError(f"{place}: {error}.") from None
        yield chat.encode(
            content + "\n\n" if isinstance(content, str) else chat.whole_text(Problem("", content, row))
        )


def _rollout_tokens(run: Run, chat: Chat) -> Iterator[tuple[int, ...]]:
    """Each episode's last turn in its context, as the very ids that the run had."""
    is_checked = False
    for row in run.iter_rollouts():
        contexts: list[tuple[int, ...]] = []
        for turn in row["turns"]:
            kept = () if turn["parent"] is None else contexts[turn["parent"]][: turn["parent_tokens"]]
            contexts.append((*kept, *turn["prompt_ids"], *turn["completion_ids"]))
        said = row["messages"][0]["content"].strip()[:40] if contexts else ""
        if said and not is_checked:
            if chat.decode(chat.encode_part(said)[1:-1]).strip() not in chat.decode(contexts[0]):
                raise UsageError(f"The rollouts of {run.folder} are token ids of another tokenizer.")
            is_checked = True
        yield from contexts[-1:]


def read_windows(path: Path, chat: Chat, length: int, count: int | None) -> np.ndarray:
    """[windows, length]. As in llama.cpp, a model's BOS takes the place of each window's first token."""
    wanted = length * (count or USUAL_WINDOWS)
    try:
        if path.is_dir():
            parts = _rollout_tokens(Run(path), chat)
        else:
            parts = (
                _row_tokens(path, chat)
                if path.suffix.lower() in SUFFIXES
                else iter([_text_tokens(path, chat, wanted)])
            )
        tokens = np.fromiter(islice(chain.from_iterable(parts), wanted), dtype=np.int64)
    except OSError as error:
        raise UsageError(f"Cannot read the corpus {path}: {error.strerror}.") from None
    if len(tokens) < length:
        raise UsageError(
            f"{path} has {len(tokens):,} tokens, fewer than one window of {length:,}. Lower --ctx."
        )
    if count and len(tokens) < wanted:
        log.warning("%s has enough tokens for only %d windows.", path, len(tokens) // length)
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    windows[:, : len(chat.bos)] = chat.bos
    return windows

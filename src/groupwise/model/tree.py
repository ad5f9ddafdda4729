"""The token tree: sequences that begin alike share their nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]


def as_indices(values: Sequence[int] | Indices) -> Indices:
    return np.asarray(values, dtype=np.int64)


def common_prefix(a: Indices, b: Indices) -> int:
    """How many leading tokens two sequences share."""
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length


def common_start(first: Sequence[object], second: Sequence[object]) -> int:
    """The same for two texts, or two lists of messages."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def prefix_order(sequences: Sequence[Indices]) -> list[int]:
    """An order in which each sequence shares as much with the one before as with any earlier one."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())


@dataclass(frozen=True, eq=False)
class Spans:
    """What the tokens of one forward pass attend to.

    A span is a run of consecutive tokens in which each is the parent of the next. Its path lists, by
    position, the slots that hold the keys of its last token's ancestors and of that token itself. Slots are
    the nodes of a tree in training, and places in the KV cache in sampling.
    """

    table: Indices  # a row a span: first token, tokens, start in `paths`, position of the first token
    paths: Indices
    positions: Indices  # of each token
    slots: Indices  # of each token
    end: Indices | None = None  # the tree's, if the slots are its nodes

    @classmethod
    def ending(cls, paths: Sequence[Indices], tokens: Sequence[int]) -> Self:
        """A span over the last so many `tokens` of each path."""
        counts, lengths = as_indices(tokens), as_indices([len(path) for path in paths])
        firsts, starts = counts.cumsum() - counts, lengths.cumsum() - lengths
        positions = np.arange(counts.sum()) + np.repeat(lengths - counts - firsts, counts)
        joined = np.concatenate(paths)
        table = np.stack([firsts, counts, starts, lengths - counts], axis=1)
        return cls(table, joined, positions, joined[np.repeat(starts, counts) + positions])


@dataclass(frozen=True, eq=False)
class TokenTree:
    """Nodes in depth-first order. Node `i` sees node `j` iff `j <= i < end[j]`."""

    tokens: Indices
    positions: Indices
    end: Indices

    @classmethod
    def merge(cls, sequences: Sequence[Indices]) -> tuple[Self, list[Indices]]:
        """The tree of the sequences, and the nodes of each."""
        size = sum(map(len, sequences))
        tokens, positions, end = np.empty((3, size), dtype=np.int64)
        previous = path = as_indices([])
        nodes, count = [path] * len(sequences), 0
        for index in prefix_order(sequences):
            sequence = sequences[index]
            shared = common_prefix(previous, sequence)
            added = np.arange(count, count + len(sequence) - shared)
            tokens[added], positions[added] = sequence[shared:], np.arange(shared, len(sequence))
            count += len(added)
            nodes[index] = path = np.concatenate([path[:shared], added])
            end[path], previous = count, sequence
        return cls(tokens[:count], positions[:count], end[:count]), nodes

    def spans(self) -> Spans:
        """A span for each leaf, from where its branch leaves the one before."""
        paths, counts, start = [as_indices([])], [], 0
        for leaf in np.flatnonzero(self.end == np.arange(1, len(self.end) + 1)).tolist():
            paths.append(np.concatenate([paths[-1][: self.positions[start]], np.arange(start, leaf + 1)]))
            counts.append(leaf + 1 - start)
            start = leaf + 1
        return replace(Spans.ending(paths[1:], counts), end=self.end)

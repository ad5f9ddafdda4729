"""A pool of key and value slots, a token each, shared by counting references."""

import numpy as np
from torch import Tensor

from groupwise.model.tree import Indices


class KVCache:
    def __init__(self) -> None:
        self._references = np.zeros(0, dtype=np.int32)
        self._free: list[int] = []
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def used_slots(self) -> int:
        return len(self._references) - len(self._free)

    def allocate(self, count: int) -> Indices:
        """New slots, with one reference each."""
        if count > len(self._free):
            size = len(self._references)
            added = max(count - len(self._free), size // 4, 1024)
            self._references = np.concatenate([self._references, np.zeros(added, dtype=np.int32)])
            self._free[:0] = range(size + added - 1, size - 1, -1)
        slots = np.array([self._free.pop() for _ in range(count)], dtype=np.int64)
        self._references[slots] = 1
        return slots

    def retain(self, slots: Indices) -> None:
        self._references[slots] += 1

    def release(self, slots: Indices) -> None:
        self._references[slots] -= 1
        self._free += slots[self._references[slots] == 0][::-1].tolist()

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store [tokens, heads, width] keys and values. Returns those of all the layer's slots."""
        pools = self._layers.get(layer) or (keys[:0].to(values.dtype), values[:0])
        if len(pools[0]) < len(self._references):
            pools = self._layers[layer] = self._grown(pools[0]), self._grown(pools[1])
        return pools[0].index_copy_(0, slots, keys.to(values.dtype)), pools[1].index_copy_(0, slots, values)

    def _grown(self, pool: Tensor) -> Tensor:
        # Head by head in memory, so that one head's keys of consecutive slots can be read as a stream.
        grown = pool.new_empty(pool.shape[1], len(self._references), pool.shape[2]).transpose(0, 1)
        grown[: len(pool)] = pool
        return grown

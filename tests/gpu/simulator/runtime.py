"""groupwise's `Runtime` for the simulated device, with its graphs and its launches of Triton kernels."""

import warnings
import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from safetensors import safe_open
from torch.utils._pytree import tree_map
from triton.runtime.interpreter import GridExecutor

from groupwise.model import operators, startup, streaming
from groupwise.model.device import Device
from groupwise.model.runtime import RUNTIMES, CudaRuntime, Graphs
from groupwise.model.segments import Segments
from groupwise.model.tree import Spans
from groupwise.preflight import memory
from groupwise.utils.bitsandbytes import import_offline
from tests.gpu.simulator.device import (
    SIM,
    Event,
    _run,
    count_memory,
    is_sim,
    on_sim,
    overwrite,
    own_time,
    real,
    report,
    size_of,
    state,
    tensors_in,
)
from tests.gpu.simulator.interpreter import watching_memory
from tests.gpu.simulator.shortcuts import with_deep_stack

_interpret, _choose = GridExecutor.__call__, Device.choose


class SimulatedGraphs(Graphs):
    """Capturing records each launch with its very tensors and scalars, and a replay repeats just those."""

    _pool_bytes = 0

    def _capture_shapes(self, step):
        """As on CUDA, the graphs share a pool that is as large as the largest step's own peak."""
        peak, before, state.peak_bytes = state.peak_bytes, state.used_bytes, state.used_bytes
        state.used_bytes -= self._pool_bytes  # which the step can use
        replayed = step()
        state.used_bytes += self._pool_bytes
        count_memory(self, growth := state.peak_bytes - before)
        self._pool_bytes, state.peak_bytes = self._pool_bytes + growth, max(peak, state.peak_bytes)
        return lambda: replayed

    def _capture(self, step):
        if state.has_only_shapes:
            return self._capture_shapes(step)
        with patch.object(state, "tape", tape := []):
            replayed = step()

        @own_time()
        def replay():
            report(Event("replay", "graph"))
            for event, repeat in tape:
                repeat()
                report(replace(event, in_graph=True))
            return replayed

        return replay


class SimulatedRuntime(CudaRuntime):
    graphs = SimulatedGraphs
    capacity = 12 * 10**9

    def __init__(self):
        self._copies = deque()  # that the side stream has yet to make

    @contextmanager
    def only_shapes(self, free_bytes):
        """Meanwhile memory is counted, but nothing is computed, and every number is 0. See `shapes.py`.

        To take more than `free_bytes` is to run out of memory.
        """
        with (
            patch.object(self, "capacity", state.used_bytes + free_bytes),
            patch.object(state, "most_bytes", self.capacity),
            self.only_counting(),
            patch.object(state, "has_only_shapes", True),
            patch.object(streaming, "safe_open", lambda path, kind, **_: safe_open(path, kind)),  # mapped
            patch.object(startup, "failing_kernels", lambda *_: {}),
        ):
            yield

    def only_counting(self):
        """Meanwhile kernels are launched but not run, which suits a model of full size."""
        return patch.object(state, "skips_kernels", True)

    def select(self, place):
        pass

    def free_bytes(self, place):
        return self.capacity - state.used_bytes

    def take_peak_bytes(self, place):
        peak, state.peak_bytes = state.peak_bytes, state.used_bytes
        return peak

    def release_memory(self):
        pass

    def synchronize(self):
        self._finish_copies()
        report(Event("sync", "synchronize"))

    def refusing_syncs(self):
        return patch.object(state, "refuses_syncs", True)

    def copy_in(self, values, target):
        target.copy_(values, non_blocking=True)

    def copy_out(self, values):
        copy = values.to("cpu", non_blocking=True, copy=True)
        return lambda: report(Event("sync", "wait")) or copy

    def host_empty(self, shape, dtype):
        values = torch.empty(shape, dtype=dtype, device="meta" if state.has_only_shapes else "cpu")
        state.host_bytes += values.nbytes
        state.peak_host_bytes = max(state.peak_host_bytes, state.host_bytes)
        weakref.finalize(values.untyped_storage(), _free_on_host, values.nbytes)
        return values

    def start_copy(self, values, target):
        """The copy is made as late as it may be, so that a missing wait gives wrong numbers."""
        if is_sim(values) == is_sim(target):
            raise ValueError("the side stream copies between the host and the device")
        report(Event("copy", "side stream"))
        if not state.has_only_shapes:
            self._copies.append((real(values.detach()), real(target.detach())))
        last = self._copies[-1] if self._copies else None

        def wait():
            report(Event("join", "side stream"))
            while any(copy is last for copy in self._copies):
                self._finish_copies(1)

        return wait

    def _finish_copies(self, count=None):
        for _ in range(count or len(self._copies)):
            values, target = self._copies.popleft()
            target.copy_(values)


def _free_on_host(size):
    state.host_bytes -= size


RUNTIME = RUNTIMES["sim"] = SimulatedRuntime()


@with_deep_stack
def _run_kernel(executor, arguments, options):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # masked lanes hold anything
        _interpret(executor, *arguments, **options)


def _is_window(executor, value):
    if executor.fn.__name__ == "_scan_level":
        return value.ndim == 4
    return value.ndim == 3 and value.stride(1) > value.stride(0)


def _traffic(executor, arguments, options):
    """The bytes that a launch moves. Tensors count whole, as a cache serves a tile that is read again.

    But where a tensor is a window on a larger block, as a layer of the KV cache is, or holds the slots of
    recurrent states, only indices say how much is touched. Then the kernel is interpreted, and every load and
    store in that block counts.
    """
    tensors = tensors_in(arguments)
    windows = [value for value in tensors if _is_window(executor, value)]
    whole = size_of([value for value in tensors if all(value is not window for window in windows)])
    if not windows:
        return whole
    integers = [value.numpy().tobytes() for value in tensors if not value.is_floating_point()]
    key = executor.fn, executor.grid, *integers
    if key not in _touched:  # layers that differ only in their addresses touch as much
        block, _touched[key] = windows[0].untyped_storage(), 0

        def watch(addresses, kind):
            inside = (addresses >= block.data_ptr()) & (addresses < block.data_ptr() + block.nbytes())
            _touched[key] += int(inside.sum()) * kind.primitive_bitwidth // 8

        with watching_memory(watch):
            _run_kernel(executor, arguments, options)
    return whole + _touched[key]


_touched = {}


@own_time()
def _launch(executor, *arguments, **options):
    if not all(map(is_sim, tensors_in(arguments))):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    arguments = tree_map(real, arguments)

    def run():
        if not state.skips_kernels:
            _run_kernel(executor, arguments, options)

    if state.tape is None:
        run()
    report(Event("launch", executor.fn.__name__, partial(_traffic, executor, arguments, options)), run)


def _stand_in(name, twin, *arguments):
    if torch.is_grad_enabled():
        return twin(*arguments)
    if not all(map(is_sim, tensors_in(arguments))):
        raise ValueError(f"{name} got a tensor of the host")

    def on_cpu(value):
        is_table = isinstance(value, Spans | Segments)
        return type(value)(**tree_map(real, vars(value))) if is_table else real(value)

    with own_time():
        run = lambda given=arguments: twin(*tree_map(on_cpu, given))  # noqa: E731
        if state.tape is None:
            result = run()
        elif name == "delta_rule":  # capturing writes nothing
            result = run((*arguments[:-1], real(arguments[-1]).clone()))
        else:
            result = None if name == "store_" else run()
        result = tree_map(lambda out: out if out is None else on_sim(out), result)
        report(Event("launch", name), lambda: overwrite(result, run()))
    return result


@contextmanager
def twins_standing_in():
    """Each twin runs as one launch in place of its kernel, which is far quicker than the interpreter."""
    names, twins = operators._cuda_kernels(True), operators.Operators()
    stand_ins = {name: partial(_stand_in, name, getattr(twins, name)) for name in names}
    with patch.object(operators, "_cuda_kernels", lambda _: stand_ins):
        yield


def _choose_simulated(name, dtype, local_rank=None):
    if name != "cuda":
        return _choose(name, dtype, local_rank)
    return Device(SIM, torch.float32 if dtype == "float32" else torch.bfloat16)


GridExecutor.__call__ = _launch
Device.choose = staticmethod(_choose_simulated)
memory.PROGRAM_BYTES["sim"] = memory.PROGRAM_BYTES["cuda"]

if import_offline():  # whose operators have a kernel for each kind of device
    for _operator in (
        torch.ops.bitsandbytes.optimizer_update_8bit_blockwise,
        torch.ops.bitsandbytes.quantize_4bit,
    ):
        torch.library.register_kernel(_operator.default, "sim", partial(_run, _operator.default))

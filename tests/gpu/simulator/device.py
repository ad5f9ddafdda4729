"""A second torch device, "sim", whose memory is really the CPU's.

It refuses tensors of mixed devices as CUDA does, counts its memory, and reports every launch, copy and sync.
"""

import weakref
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from unittest.mock import patch

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.gpu.simulator.shapes import without_values
from tests.gpu.simulator.trees import tree_leaves, tree_map


class _Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, *_):
        pass

    def device(self, _):
        return nullcontext()


def _keeping_parameters(*arguments, apply=torch.nn.Module._apply, **options):
    """As on CUDA, a module that moves keeps its parameter objects, so that tied weights stay tied."""
    with patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
        return apply(*arguments, **options)


_setup_privateuseone_for_python_backend("sim", _Module())
torch.nn.Module._apply = _keeping_parameters
torch.autograd.set_multithreading_enabled(False)

SIM = torch.device("sim", 0)
aten = torch.ops.aten

_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "_unique2", "bincount"}
_FRESH_BYTES = 32 << 20  # the system hands out larger blocks as zeros, which take no memory until written
_ALLOCATIONS = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"}
_METADATA = {"_unsafe_view", "set_", "resize_"}
_INDEXED = {"index", "index_put_", "index_put", "_index_put_impl_"}
_GATHERS = {"index", "index_select", "embedding", "gather"}


@dataclass
class Event:
    """One thing that the device was asked to do."""

    kind: str  # "launch", "copy" (to or from the host), "sync", "join" of a side stream, or "replay"
    name: str
    moved: Callable[[], int] = int  # its bytes to and from the device's memory
    in_graph: bool = False


@dataclass
class State:
    used_bytes: int = 0
    peak_bytes: int = 0
    most_bytes: float = float("inf")
    host_bytes: int = 0  # of `host_empty`
    peak_host_bytes: int = 0
    own_seconds: float = 0.0  # spent in doing what a GPU would do by itself
    refuses_syncs: bool = False
    skips_kernels: bool = False
    has_only_shapes: bool = False
    tape: list | None = None  # while a graph is captured: each launch's event, and a call that repeats it
    logs: list = field(default_factory=list)
    depth: int = 0


state = State()
_storages = weakref.WeakValueDictionary()


@contextmanager
def recording():
    """Yields the list that the events go to."""
    state.logs.append(events := [])
    try:
        yield events
    finally:
        state.logs.pop()


@contextmanager
def own_time():
    started = perf_counter()
    state.depth += 1
    try:
        yield
    finally:
        state.depth -= 1
        state.own_seconds += 0 if state.depth else perf_counter() - started


def report(event, repeat=None):
    if state.tape is not None:
        if event.kind != "launch":
            raise RuntimeError(f"a {event.kind} ({event.name}) is not permitted while capturing")
        state.tape.append((event, repeat))
    elif event.kind == "sync" and state.refuses_syncs:
        raise RuntimeError(f"called a synchronizing operation ({event.name})")
    else:
        for log in state.logs:
            log.append(event)


def is_sim(value):
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def real(value):
    """The CPU's view of a tensor, a storage or the device. Anything else is left as it is."""
    if is_sim(value):
        view = torch.empty(0, dtype=value.dtype)
        return view.set_(value.untyped_storage().real, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, torch.UntypedStorage):
        return value.real
    return torch.device("cpu") if isinstance(value, torch.device) and value.type == "sim" else value


def _free(size):
    state.used_bytes -= size


def count_memory(holder, size):
    """So many bytes of the device are in use for as long as `holder` lives."""
    if state.used_bytes + size > state.most_bytes:
        raise torch.OutOfMemoryError(f"The simulated device has no room for {size:,} more bytes.")
    state.used_bytes += size
    state.peak_bytes = max(state.peak_bytes, state.used_bytes)
    weakref.finalize(holder, _free, size)


def on_sim(values, into=None):
    """The device's view of a CPU tensor."""
    storage = values.untyped_storage()
    key = storage._cdata, (size := storage.nbytes())
    if (twin := _storages.get(key)) is None:
        twin = _storages[key] = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), SIM, size)
        twin.real = storage
        count_memory(twin, size)
    into = torch._C._acc.create_empty_tensor((0,), values.dtype) if into is None else into
    layout = values.storage_offset(), values.shape, values.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_AS_ON_CPU, into, twin, *layout)
    return into


def tensors_in(*trees):
    return [value for value in tree_leaves(trees) if isinstance(value, torch.Tensor)]


def size_of(*trees):
    """A tensor that is named twice, or that repeats its values, counts once."""
    sizes = {
        value.data_ptr(): min(value.nbytes, value.untyped_storage().nbytes()) for value in tensors_in(trees)
    }
    return sum(sizes.values())


def overwrite(recorded, fresh):
    """A graph's results land where they did when it was captured."""
    for old, new in zip(tensors_in(recorded), tensors_in(fresh), strict=True):
        if old.data_ptr() != new.data_ptr():
            real(old).copy_(real(new))


def _kinds(operator, arguments, options):
    name, target = operator._opname, options.get("device")
    indices = tensors_in(arguments[1]) if name in _INDEXED else []
    if name == "copy_" and is_sim(arguments[0]) != is_sim(arguments[1]):
        return ["copy"] if arguments[2:] == (True,) else ["copy", "sync"]
    if name == "_to_copy" and target is not None and (target.type == "sim") != is_sim(arguments[0]):
        return ["copy"] if options.get("non_blocking") else ["copy", "sync"]
    on_host = [value for value in tensors_in(arguments, options) if not is_sim(value) and value.ndim]
    if any(all(value is not index for index in indices) for value in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got sim and cpu")
    if on_host:
        return ["copy", "sync", "launch"]
    is_ragged = operator is aten.repeat_interleave.Tensor and options.get("output_size") is None
    if name in _SYNCS or is_ragged or any(index.dtype == torch.bool for index in indices):
        return ["launch", "sync"]
    return [] if operator.is_view or name in _ALLOCATIONS | _METADATA else ["launch"]


def _compute(operator, arguments, options):
    """On the CPU, which lacks two things that CUDA has."""
    if operator is aten.mm.dtype:
        return arguments[0].to(arguments[2]) @ arguments[1].to(arguments[2])
    if operator._opname == "histc":
        return operator(arguments[0].float(), *arguments[1:], **options).to(arguments[0].dtype)
    return operator(*arguments, **options)


def _moved(name, arguments, result):
    if name in _GATHERS:
        return 2 * size_of(result)
    return 2 * size_of(arguments[3]) if name == "index_copy_" else size_of(arguments) + size_of(result)


@own_time()
def _run(operator, *arguments, **options):
    name, kinds = operator._opname, _kinds(operator, arguments, options)
    on_cpu = tree_map(real, (arguments, options))
    if state.tape is not None and kinds and operator._schema.is_mutable:  # capturing does none of the work
        result = on_cpu[1].get("out", on_cpu[0][0])
    elif state.has_only_shapes and not (operator.is_view or name in _METADATA):
        result = without_values(_compute, operator, *on_cpu)
    else:
        result = _compute(operator, *on_cpu)
    is_skipped = (state.tape is not None or state.skips_kernels) and not state.has_only_shapes
    if name in _ALLOCATIONS and is_skipped and result.nbytes < _FRESH_BYTES:
        result.zero_()  # no kernel will fill it, and it may become an index or a log-probability
    goes_to_host = "copy" in kinds and name in ("copy_", "_to_copy") and is_sim(arguments[name == "copy_"])
    if not goes_to_host:
        pairs = zip(tree_leaves((arguments, options)), tree_leaves(on_cpu), strict=True)
        given = {id(view): value for value, view in pairs if is_sim(value)}
        result = tree_map(
            lambda out: on_sim(out, given.get(id(out))) if torch.is_tensor(out) else out, result
        )
    for kind in kinds:
        moved = _moved(name, arguments, result) if state.logs or state.tape is not None else 0
        event = Event(kind, name, partial(int, moved if kind == "launch" else 0))
        report(event, lambda: overwrite(result, _compute(operator, *on_cpu)))
    return result


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused operation, as on a GPU."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, q.new_full((), -torch.inf))
    if q.shape[-1] != v.shape[-1]:  # which the fused one cannot do
        return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, scale=scale)[
            0
        ]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _register(library):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        space, _, short = name.partition("::")
        if space != "aten" or short.startswith(("_fw_primal", "_make_dual", "is_pinned")):
            continue
        packet, _, overload = short.partition(".")
        if has(name, "CPU") or not has(name, "CompositeImplicitAutograd"):
            operator = getattr(getattr(aten, packet), overload or "default")
            if not (operator.is_view and has(name, "CompositeExplicitAutograd")):
                library.impl(short, partial(_run, operator), "PrivateUse1")
    for key in "AutogradPrivateUse1", "PrivateUse1":
        library.impl("scaled_dot_product_attention", _attention, key)
    return library


_library = _register(torch.library.Library("aten", "IMPL"))

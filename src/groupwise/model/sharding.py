"""A backend whose weights are spread over ranks by FSDP2. Every rank has to make each call here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from groupwise.model.backend import Backend
from groupwise.model.weights import local_part, trainable


def shard(backend: Backend, mesh: DeviceMesh) -> None:
    """Layer by layer, which also moves the model to the mesh's device."""
    policy = MixedPrecisionPolicy(backend.device.dtype, torch.float32, cast_forward_inputs=False)
    layers = [module for module in backend.modules() if isinstance(module, GradientCheckpointingLayer)]
    for module in (*reversed(layers), backend):
        # By default the root stays gathered after a pass without gradients, and would miss the next update.
        sharded: FSDPModule = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        # The shares of the loss have global denominators already, so gradients are summed.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


@torch.no_grad()
def gather(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """One whole tensor at a time."""
    for name, tensor in tensors.items():
        yield name, tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def scatter(tensors: Mapping[str, Tensor], read: Callable[[str], Tensor] | None, mesh: DeviceMesh) -> None:
    """Fill them with the whole values that rank 0 reads."""
    for name, tensor in tensors.items():
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if read:
            whole.copy_(read(name))
        placements = tensor.placements if isinstance(tensor, DTensor) else None
        local_part(tensor).copy_(local_part(distribute_tensor(whole, mesh, placements)))


class ShardSnapshot:
    """This rank's part of the trainable weights. FSDP holds on to their memory, so values are exchanged."""

    def __init__(self, model: nn.Module) -> None:
        self._pairs = [(value, local_part(value).clone()) for value in trainable(model).values()]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with torch.no_grad():
            self._exchange()
            try:
                yield
            finally:
                self._exchange()

    def _exchange(self) -> None:
        for parameter, kept in self._pairs:
            live = local_part(parameter).clone()
            local_part(parameter).copy_(kept)
            kept.copy_(live)

"""Simulated weight-only quantisation: torchao rounds each weight, and the model computes with the result."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from groupwise.errors import UsageError, missing_extra

# How many values of a row share a scale; None for the whole row.
BLOCKS = {"int8": None, "int4": 32, "fp8": None, "nvfp4": 16}


def rounded(weight: Tensor, form: str) -> Tensor:
    """A weight [outputs, inputs] in fp32, after a round trip through the format."""
    try:
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
        from torchao.quantization import Float8Tensor, IntxUnpackedToInt8Tensor
    except ImportError:
        raise UsageError(missing_extra("--quantize", "quantize")) from None
    width = weight.shape[1]
    block = BLOCKS[form] or width
    padded = nn.functional.pad(weight, (0, -width % block)).contiguous()
    if form == "nvfp4":  # E2M1 values, an E4M3 scale a block, and one fp32 scale
        packed = NVFP4Tensor.to_nvfp4(padded, per_tensor_scale=per_tensor_amax_to_scale(padded.abs().max()))
    elif form == "fp8":
        packed = Float8Tensor.from_hp(padded)
    else:
        packed = IntxUnpackedToInt8Tensor.from_hp(padded, (1, block), getattr(torch, form))
    result: Tensor = (packed.dequantize(torch.float32) if form == "nvfp4" else packed.dequantize())[:, :width]
    return result.where(weight != 0, 0)  # a row of zeros has a scale of 0


def _matrices(model: Any) -> Iterator[Tensor]:
    """Views [outputs, inputs] of the linear layers and experts. Embeddings, the head and routers stay."""
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        own = name.rpartition(".")[2]
        if type(module).__name__ == "Conv1D":
            yield module.weight.T
        elif isinstance(module, nn.Linear) and module is not head and own not in ("gate", "router"):
            yield module.weight
        elif own == "experts":
            for stack in (value for value in module.parameters(recurse=False) if value.ndim == 3):
                yield from stack.mT if getattr(module, "is_transposed", False) else stack


@torch.no_grad()
def quantise(model: Any, form: str) -> None:
    for matrix in _matrices(model):
        matrix.copy_(rounded(matrix.float().cpu(), form))  # MPS has no fp8

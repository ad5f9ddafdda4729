"""An estimate of a run's peak memory on one device, from the model's shape alone."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from groupwise.config.schema import Config
from groupwise.errors import UsageError
from groupwise.model.device import Device
from groupwise.model.head import CHUNK_LOGITS
from groupwise.model.loading import ModelSource
from groupwise.model.startup import token_bytes
from groupwise.model.weights import trainable, with_adapter

_FP32 = 4
# The program and the allocator's slack: Python and torch, or CUDA's context, kernels and NCCL's buffers.
_PROGRAM_BYTES = {"cpu": 700_000_000, "mps": 700_000_000, "cuda": 2_000_000_000}
# The plain operators hold a chunk of logits in bf16 and fp32, and an exponential of it.
_PLAIN_LOGIT_BYTES = 10


@dataclass(frozen=True)
class Machine:
    device: Device
    processes: int
    free_bytes: int  # for each
    is_here: bool  # then this program has taken its own share already


def estimate_memory(
    config: Config, source: ModelSource, machine: Machine, episode_tokens: int
) -> dict[str, int]:
    """Bytes by part, on rank 0, which needs the most. The KV cache shrinks to fit, down to one episode."""
    shape, device, ranks = source.config.get_text_config(), machine.device, machine.processes
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(source.config))
        if config.model.lora:
            with_adapter(model, replace(source, adapter=None), 0)
    every = sum(value.numel() for value in model.parameters())
    trained = sum(value.numel() for value in trainable(model).values())
    episodes = config.rollout.prompts * config.rollout.group_size
    tokens = min(config.train.micro_batch_tokens, episodes * episode_tokens // config.train.updates_per_batch)
    inner = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    width, layers, is_half = device.dtype.itemsize, shape.num_hidden_layers, device.dtype != torch.float32
    is_exact, is_local = device.place.type == "cpu" and not is_half, not config.sampler.base_url
    # What a layer keeps of a token for the backward pass, and with checkpointing only its input.
    layer = (6 * shape.hidden_size + 3 * inner) * width if is_exact else _plain_layer(shape, inner, width)
    checkpointed = episode_tokens * (layer + layers * shape.hidden_size * _FP32)
    embeddings = {
        id(module.weight): module.weight.numel()
        for module in (model.get_input_embeddings(), model.get_output_embeddings())
    }
    # FSDP gathers the embeddings and two layers at a time, with their gradients on the way out.
    gathered = sum(embeddings.values()) + 2 * (every - sum(embeddings.values())) // layers
    return {
        "weights": _FP32 * every // ranks,
        "gradients_and_optimiser": 3 * _FP32 * trained // ranks,
        "reference": _FP32 * trained // ranks if config.objective.kl else 0,
        "working_weights": gathered * (width + (width + _FP32) * (trained == every))
        if ranks > 1
        else width * every * is_half,
        "sampling_copy": (_FP32 + width * is_half) * every if ranks > 1 and is_local else 0,
        "earlier_versions": _FP32 * trained * config.rollout.max_lag * is_local,
        "kv_cache": token_bytes(shape, device) * episode_tokens * is_local,
        "activations": max(tokens * layers * layer, checkpointed),
        "logits": min(CHUNK_LOGITS, max(tokens, episode_tokens) * shape.vocab_size)
        * (_FP32 if is_exact else _PLAIN_LOGIT_BYTES),
        "program": _PROGRAM_BYTES[device.place.type],
    }


def _plain_layer(shape: Any, inner: int, width: int) -> int:
    """Stock norms keep two fp32 tensors each, and the stock MLP one more of its width than our kernel."""
    heads = getattr(shape, "num_attention_heads", 1)
    queries = heads * (getattr(shape, "head_dim", None) or shape.hidden_size // heads)
    size: int = (4 * shape.hidden_size + 3 * queries) * _FP32 + (
        5 * shape.hidden_size + 5 * queries + 4 * inner
    ) * width
    return size


def require_memory(
    config: Config, source: ModelSource, machine: Machine, episode_tokens: int
) -> dict[str, Any]:
    parts = estimate_memory(config, source, machine, episode_tokens)
    needed = sum(parts.values())
    if needed - parts["program"] * machine.is_here > machine.free_bytes:
        mends = {
            "gradients_and_optimiser": "Set model.lora, or use more GPUs with torchrun",
            "weights": "Use more GPUs with torchrun",
            "sampling_copy": "Sample on servers, with sampler.base_url",
            "earlier_versions": "Lower rollout.max_lag",
            "activations": "Lower train.micro_batch_tokens or rollout.max_tokens",
        }
        largest = sorted(mends, key=lambda name: -parts[name])[:2]
        raise UsageError(
            f"This run needs about {needed / 1e9:.1f} GB, but {machine.device.place} has "
            f"{machine.free_bytes / 1e9:.1f} GB free. "
            + " ".join(
                f"{mends[name]} ({name.replace('_', ' ')}: {parts[name] / 1e9:.1f} GB)." for name in largest
            )
        )
    return {"bytes": needed, "free_bytes": machine.free_bytes, "processes": machine.processes, "parts": parts}

"""An estimate of a run's peak memory, from the model's shape alone."""

from dataclasses import replace

import torch
import transformers

from groupwise.model.head import CHUNK_LOGITS
from groupwise.model.weights import trainable, with_adapter
from groupwise.training.inputs import Inputs

_FP32 = 4
# Python, torch and the allocator's slack.
_PROGRAM_BYTES = 700_000_000


def estimate_memory(inputs: Inputs, episode_tokens: int) -> dict[str, int]:
    """Bytes by part, for episodes of that length. The KV cache is apart: it shrinks to fit, and is freed."""
    config, shape = inputs.config, inputs.source.config.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(inputs.source.config)
        if config.model.lora:
            with_adapter(model, replace(inputs.source, adapter=None), 0)
    trained = sum(value.numel() for value in trainable(model).values())
    longest = min(inputs.context_tokens, episode_tokens)
    episodes = config.rollout.prompts * config.rollout.group_size
    tokens = min(config.train.micro_batch_tokens, episodes * longest // config.train.updates_per_batch)
    inner = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    # What a layer keeps of a token for the backward pass, and with checkpointing only its input.
    layer = (6 * shape.hidden_size + 3 * inner) * inputs.device.dtype.itemsize
    layers = shape.num_hidden_layers
    checkpointed = longest * (layer + layers * shape.hidden_size * _FP32)
    return {
        "weights": _FP32 * sum(value.numel() for value in model.parameters()),
        "gradients_and_optimiser": 3 * _FP32 * trained,
        "reference": _FP32 * trained if config.objective.kl else 0,
        "earlier_versions": _FP32 * trained * config.rollout.max_lag,
        "activations": max(tokens * layers * layer, checkpointed),
        "logits": _FP32 * min(CHUNK_LOGITS, max(tokens, longest) * shape.vocab_size),
        "program": _PROGRAM_BYTES,
    }

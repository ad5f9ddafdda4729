"""Loading a model and its tokenizer, with a short message for whatever a user can get wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers.utils import logging as transformers_logging

from groupwise.config.schema import ModelConfig
from groupwise.errors import UsageError, first_line
from groupwise.model.device import Device


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Keep its progress bars out of our display."""
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()


@contextmanager
def _explained(name: str, part: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except Exception as error:  # the hub client and each file reader have error types of their own
        where = "the folder" if Path(name).is_dir() else "no such folder exists, and the hub model"
        raise UsageError(
            f'model.name: cannot load the {part} of "{name}": {where} gave: {first_line(error)}\n'
            "Give a Hugging Face hub id, or a folder that save_pretrained wrote."
        ) from error


def context_tokens(config: Any) -> int | None:
    """The longest sequence that a model takes. Up to it, rotary frequencies do not depend on the batch."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "longrope":
            return int(parameters["original_max_position_embeddings"])
    limit: int | None = getattr(config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


@dataclass(frozen=True)
class ModelSource:
    """All of a model but its weights: enough to check a run's inputs before the slow part."""

    settings: ModelConfig
    config: Any
    tokenizer: Any
    generation_config: Any
    revision: str | None  # the commit, for a model from the hub

    @classmethod
    def open(cls, settings: ModelConfig) -> Self:
        name, options = settings.name, {"revision": settings.revision, "trust_remote_code": False}
        with _explained(name, "configuration"):
            config = transformers.AutoConfig.from_pretrained(name, **options)
            cached = transformers.utils.cached_file(name, "config.json", revision=settings.revision)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise UsageError(
                f'model.name: "{name}" is a {config.model_type} model, not a causal language model.'
            )
        with _explained(name, "tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("there are no tokenizer files")
        try:
            generation = transformers.GenerationConfig.from_pretrained(name, revision=settings.revision)
        except (OSError, ValueError):
            generation = transformers.GenerationConfig()
        revision = None if Path(name).is_dir() else Path(cached).parent.name
        return cls(settings, config, tokenizer, generation, revision)

    def load(self, device: Device) -> Any:
        """The stock model, with fp32 master weights and without dropout."""
        with _explained(self.settings.name, "weights"):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.settings.name,
                revision=self.settings.revision,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise UsageError(
                f'model.name: "{self.settings.name}" lacks {len(missing)} weights, such as {missing[0]}.'
            )
        return model.to(device.place).eval()

    def save(self, model: Any, folder: Path) -> None:
        with quiet_transformers():
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

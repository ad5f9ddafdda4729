"""The weights that a run trains: the whole model, or a LoRA adapter on it, through peft."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from groupwise.errors import UsageError, first_line
from groupwise.model.device import CPU, Device
from groupwise.model.loading import ADAPTER_WEIGHTS, ModelSource, quiet_transformers


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard, without a copy; of a tensor that is not sharded, all of it."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]


def with_adapter(model: Any, source: ModelSource, seed: int) -> Any:
    """The peft wrapper. The adapter's layers go into `model` itself, and are never merged there."""
    import peft

    lora = source.settings.lora
    assert lora
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(seed % 2**63)
            if source.adapter:
                return peft.PeftModel.from_pretrained(model, str(source.adapter), is_trainable=True).eval()
            settings = peft.LoraConfig(
                task_type="CAUSAL_LM",
                r=lora.rank,
                lora_alpha=lora.alpha or 2 * lora.rank,
                target_modules=list(lora.targets) or "all-linear",
            )
            return peft.get_peft_model(model, settings, revision=source.base_commit).eval()
    except Exception as error:  # peft and the file readers have error types of their own
        key = "model.name" if source.adapter else "model.lora"
        raise UsageError(f"{key}: the adapter cannot be set up: {first_line(error)}") from error


def _state_in(model: nn.Module, dtype: torch.dtype) -> dict[str, Tensor] | None:
    """Tied weights stay one tensor, which is how `save_pretrained` knows them."""
    if dtype == torch.float32:
        return None
    cast = {id(value): value.detach().to("cpu", dtype) for value in model.parameters()}
    return {name: cast.get(id(value), value) for name, value in model.state_dict(keep_vars=True).items()}


@dataclass(frozen=True)
class Weights:
    source: ModelSource
    model: Any  # the stock class
    adapter: Any | None

    @classmethod
    def load(cls, source: ModelSource, device: Device, seed: int) -> Self:
        model = source.load(device)
        return cls(source, model, with_adapter(model, source, seed) if source.settings.lora else None)

    def save(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """A folder that `from_pretrained` loads. An adapter is small, and always stays in fp32."""
        with quiet_transformers():
            if self.adapter:
                for settings in self.adapter.peft_config.values():
                    if isinstance(settings.target_modules, set):  # whose order differs between processes
                        settings.target_modules = sorted(settings.target_modules)
                self.adapter.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)
            else:
                self.model.save_pretrained(folder, state_dict=_state_in(self.model, dtype))
            self.source.tokenizer.save_pretrained(folder)

    def restore(self, folder: Path) -> None:
        """Take the values that `save` wrote."""
        try:
            if self.adapter:
                import peft

                peft.set_peft_model_state_dict(self.adapter, load_file(folder / ADAPTER_WEIGHTS))
            else:  # through transformers, which stores some weights under other names and in other shapes
                self.model.load_state_dict(self.source.load(CPU, folder).state_dict())
        except RuntimeError as error:
            raise UsageError(f"model.name: the weights of {folder} do not fit this model.") from error


class Snapshot:
    """The trainable weights as they are now. Under LoRA that is the adapter alone, never the base model."""

    def __init__(self, model: nn.Module, saved: Mapping[str, Tensor] | None = None) -> None:
        parameters = trainable(model)
        self.values = {
            name: (saved[name] if saved else value.data).to(value.device, copy=True)
            for name, value in parameters.items()
        }
        self._places = [(value, value.data, self.values[name]) for name, value in parameters.items()]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model computes with these values meanwhile, and without gradients. Nothing is copied."""
        try:
            for parameter, _, kept in self._places:
                parameter.data = kept
            with torch.no_grad():
                yield
        finally:
            self.leave()

    def leave(self) -> None:
        for parameter, live, _ in self._places:
            parameter.data = live


class CastWeights:
    """The linear layers' present weights in the precision of the arithmetic.

    Autocast would make the same copies again for every decoded token.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        tied = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
        self._pairs = [
            (weight, weight.data.to(dtype))
            for weight in weights
            if id(weight) not in tied and weight.dtype != dtype
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        before = [weight.data for weight, _ in self._pairs]
        try:
            for weight, cast in self._pairs:
                weight.data = cast
            yield
        finally:
            self._put_back(before)

    def _put_back(self, values: list[Tensor]) -> None:
        try:
            for (weight, _), value in zip(self._pairs, values, strict=True):
                weight.data = value
        except KeyboardInterrupt:  # a checkpoint is about to save them; there is never a second one
            self._put_back(values)
            raise

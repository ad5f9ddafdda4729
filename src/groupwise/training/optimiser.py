"""AdamW over fp32 master weights, with clipping, and a guard against gradients that are not finite."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from groupwise.config.schema import TrainConfig
from groupwise.errors import RunError
from groupwise.model.weights import trainable

log = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 3


def _norm(gradients: list[Tensor]) -> float:
    # Row by row: one fp32 sum over a whole embedding matrix loses digits.
    rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
    return float(torch.linalg.vector_norm(rows.cpu().double()))


class Optimiser:
    def __init__(self, model: nn.Module, settings: TrainConfig) -> None:
        self.parameters = trainable(model)
        self._max_norm = settings.max_grad_norm
        # As in the Hugging Face trainer, biases and norms do not decay.
        groups = [
            {"params": [value for value in self.parameters.values() if (value.ndim > 1) == decays]}
            | {"weight_decay": settings.weight_decay if decays else 0.0}
            for decays in (True, False)
        ]
        self.adamw = torch.optim.AdamW(groups, betas=settings.betas, fused=True)
        # Made now, so that the state does not land among the first step's freed activations and split them.
        for value in self.parameters.values():
            moments = {"exp_avg": torch.zeros_like(value), "exp_avg_sq": torch.zeros_like(value)}
            self.adamw.state[value] = {"step": value.new_zeros(()), **moments}
        self.skipped = self.skipped_in_a_row = 0

    @property
    def counters(self) -> dict[str, int]:
        return {"skipped": self.skipped, "skipped_in_a_row": self.skipped_in_a_row}

    def _tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{part}": tensor
            for name, parameter in self.parameters.items()
            for part, tensor in self.adamw.state[parameter].items()
        }

    def save(self, path: Path) -> None:
        save_file({name: tensor.contiguous() for name, tensor in self._tensors().items()}, path)

    def restore(self, path: Path, counters: Mapping[str, int]) -> None:
        with safe_open(path, "pt") as file:
            for name, tensor in self._tensors().items():
                tensor.copy_(file.get_tensor(name))
        self.skipped, self.skipped_in_a_row = counters["skipped"], counters["skipped_in_a_row"]

    def step(self, learning_rate: float) -> float | None:
        """Apply and clear the gradients. Returns their norm before clipping, or None if it is not finite."""
        gradients = []
        for parameter in self.parameters.values():
            # AdamW would pass over a missing gradient, so that skipping tied groups would change the result.
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        norm = _norm(gradients)
        if math.isfinite(norm):
            if norm > self._max_norm:
                torch._foreach_mul_(gradients, self._max_norm / norm)
            for group in self.adamw.param_groups:
                group["lr"] = learning_rate
            self.adamw.step()
        self.adamw.zero_grad()
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if not self.skipped_in_a_row:
            return norm
        self.skipped += 1
        if self.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise RunError(
                f"The gradient was not finite in {self.skipped_in_a_row} steps in a row. Look at the scale "
                "of the rewards and at any surrogate of your own, or lower train.learning_rate."
            )
        log.warning("The gradient was not finite, so this step left the weights as they were.")
        return None

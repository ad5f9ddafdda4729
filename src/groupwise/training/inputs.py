"""Everything that a run takes from its user, read and checked before the model's weights are loaded."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from platform import python_version
from typing import Any, Self

import torch

from groupwise.config.schema import Config
from groupwise.episodes import Problem
from groupwise.errors import UsageError
from groupwise.model.chat import Chat
from groupwise.model.device import Device
from groupwise.model.loading import ModelSource, context_tokens
from groupwise.objective.objective import Objective
from groupwise.objective.selection import UserSurrogate
from groupwise.rewards.selection import Rewards
from groupwise.tasks.task import Task, content_hash
from groupwise.usercode import code_hash

log = logging.getLogger(__name__)

_LIBRARIES = ("groupwise", "torch", "transformers", "tokenizers", "numpy", "numba")
# More than a chat template adds to a message.
_TEMPLATE_TOKENS = 64


def _fitting(problems: Sequence[Problem], chat: Chat, limit: int, kind: str) -> list[Problem]:
    """The problems whose prompt leaves room for a reply. A prompt is never cut."""
    if not problems:
        return []
    overhead = len(chat.encode(chat.prompt_text(replace(problems[0], prompt="?"))))

    def fits(problem: Problem) -> bool:
        # A token is at least a byte, so most prompts need not be tokenised to know.
        parts = [problem.prompt] if isinstance(problem.prompt, str) else problem.prompt
        bound = overhead + sum(len(str(part).encode(errors="replace")) + _TEMPLATE_TOKENS for part in parts)
        return bound < limit or 0 < len(chat.encode(chat.prompt_text(problem))) < limit

    kept = [problem for problem in problems if fits(problem)]
    message = f"{len(problems) - len(kept)} of {len(problems)} {kind} prompts leave no room in {limit} tokens"
    if 2 * len(kept) < len(problems):
        raise UsageError(f"{message}. Raise rollout.max_context if the model allows it, or shorten them.")
    if len(kept) < len(problems):
        log.warning("%s, and are skipped.", message)
    return kept


@dataclass(frozen=True)
class Inputs:
    config: Config
    task: Task
    rewards: Rewards
    objective: Objective
    device: Device
    source: ModelSource
    chat: Chat
    context_tokens: int
    skipped_prompts: int

    @classmethod
    def check(cls, config: Config, task: Task, rewards: Rewards) -> Self:
        objective = Objective.of(config)
        device = Device.choose(config.model.device, config.model.dtype)
        source = ModelSource.open(config.model)
        chat = Chat(source.tokenizer, config.model, config.task)
        limit = context_tokens(source.config) or sys.maxsize
        if (config.rollout.max_context or 0) > limit:
            log.warning(
                "rollout.max_context is above this model's context, so %d tokens is the limit.", limit
            )
        limit = min(limit, config.rollout.max_context or limit)
        held_out = task.held_out[: config.eval.problems]
        fitting = replace(
            task,
            train=_fitting(task.train, chat, limit, "training"),
            held_out=_fitting(held_out, chat, limit, "held-out"),
        )
        skipped = len(task.train) + len(held_out) - len(fitting.train) - len(fitting.held_out)
        chat.prompt_text(fitting.train[0])  # a template that refuses the data should do so now
        return cls(config, fitting, rewards, objective, device, source, chat, limit, skipped)

    def record(self) -> dict[str, Any]:
        """What `run.json` says of them."""
        code = {f"rewards.{reward.name}": code_hash(reward.function) for reward in self.rewards.evaluation}
        if isinstance(surrogate := self.objective.surrogates[self.objective.chosen], UserSurrogate):
            code["objective.surrogate"] = code_hash(surrogate.function)
        return {
            "config": self.config.model_dump(),
            "versions": {"python": python_version()} | {name: version(name) for name in _LIBRARIES},
            "model_revision": self.source.revision,
            "rewards": {reward.name: reward.weight for reward in self.rewards.training},
            "hashes": {
                "data": content_hash(self.task.train),
                "eval_data": content_hash(self.task.held_out),
                **code,
            },
            "problems": {
                "train": len(self.task.train),
                "held_out": len(self.task.held_out),
                "too_long": self.skipped_prompts,
            },
            "device": str(self.device.place),
            "dtype": str(self.device.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "world_size": 1,
        }

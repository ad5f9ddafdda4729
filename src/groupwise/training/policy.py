"""The loaded model, with the sampler and the runner that use it."""

import logging
from dataclasses import dataclass
from typing import Self

from groupwise.model.device import keep_freed_memory
from groupwise.model.startup import Startup, start_backend
from groupwise.model.weights import Weights
from groupwise.rollout.runner import Runner
from groupwise.sampling.engine import LocalSampler
from groupwise.sampling.reply import Vocabulary
from groupwise.sampling.sampler import Sampler
from groupwise.training.inputs import Inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policy:
    weights: Weights
    startup: Startup
    sampler: Sampler
    runner: Runner

    @classmethod
    def load(cls, inputs: Inputs) -> Self:
        source, chat, device = inputs.source, inputs.chat, inputs.device
        log.info("Loading %s on %s.", inputs.config.model.name, device.place)
        keep_freed_memory()
        text = chat.encode(chat.prompt_text(inputs.task.train[0]))
        weights = Weights.load(source, device, inputs.config.seed)
        startup = start_backend(weights.model, device, text)
        if startup.why_rows:
            log.info(
                "This model cannot use the token tree (%s), so it runs on padded rows.", startup.why_rows
            )
        if startup.why_inexact:
            log.info(
                "This run is not exact to the bit: %s. same_weight_logprob_abs_diff has the real gap.",
                startup.why_inexact,
            )
        sampler = LocalSampler(startup.backend, Vocabulary(chat.stop_ids, chat.decode))
        return cls(weights, startup, sampler, Runner(inputs.config, sampler, chat, inputs.context_tokens))

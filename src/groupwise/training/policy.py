"""The loaded model, with the sampler and the runner that use it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from groupwise.model.device import keep_freed_memory
from groupwise.model.startup import Startup, start_backend
from groupwise.model.versions import Versions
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
    versions: Versions
    startup: Startup
    sampler: Sampler
    runner: Runner

    @classmethod
    def load(cls, inputs: Inputs, folder: Path) -> Self:
        """`folder` takes the ledger and the episodes' files."""
        source, chat, device = inputs.source, inputs.chat, inputs.device
        log.info("Loading %s on %s.", inputs.config.model.name, device.place)
        keep_freed_memory()
        text = chat.encode(inputs.first_prompt)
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
        versions = Versions(weights.model, 0 if inputs.teacher else inputs.config.rollout.max_lag)
        sampler = LocalSampler(startup.backend, Vocabulary(chat.stop_ids, chat.decode), versions)
        runner = Runner(inputs.config, sampler, chat, inputs.context_tokens, folder)
        return cls(weights, versions, startup, sampler, runner)

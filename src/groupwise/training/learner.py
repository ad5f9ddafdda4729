"""The learner: from episodes with advantages to one optimiser step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from groupwise.config.schema import Config
from groupwise.episodes import Episode
from groupwise.model.backend import Backend, Scored
from groupwise.model.tree import as_indices
from groupwise.objective.aggregation import token_shares
from groupwise.objective.objective import Objective
from groupwise.objective.surrogates import Tokens
from groupwise.training.micro_batches import Example, MicroBatch, plan_micro_batches
from groupwise.training.optimiser import Optimiser

Metrics = dict[str, float | None]


class Learner:
    def __init__(self, config: Config, backend: Backend, objective: Objective) -> None:
        self._config, self._backend, self._objective = config, backend, objective
        self.optimiser = Optimiser(backend.model, config.train)

    def step(self, episodes: Sequence[Episode], learning_rate: float, version: int | None) -> Metrics:
        """`version` is the policy version that the weights now equal, or None between two."""
        metrics = self.accumulate(episodes, version)
        norm = self.optimiser.step(learning_rate)
        return metrics | {
            "grad_norm": norm,
            "learning_rate": learning_rate,
            "non_finite_steps": self.optimiser.skipped,
        }

    def accumulate(self, episodes: Sequence[Episode], version: int | None) -> Metrics:
        """Add the gradient of the step's loss to the parameters' `grad`."""
        counted = self._examples(episodes, version)
        # A zero advantage has a zero gradient. Such episodes are in the denominators all the same.
        computed = [example for example in counted if example.advantage]
        target = self._config.train.micro_batch_tokens
        batches = plan_micro_batches(computed, target, self._backend.shares_prefixes)
        totals: dict[str, Tensor] = {}
        for batch in batches:
            for name, value in self._backward(batch, recompute=batch.tokens > target).items():
                totals[name] = totals.get(name, 0) + value
        sums = {name: float(value) for name, value in totals.items()}
        tokens = sum(len(example.logq) for example in counted)
        on_policy = sum(example.on_policy for example in computed)
        return {
            "loss": sums.get("loss", 0.0) if counted else None,
            "clip_ratio/region_mean": sums.get("gated_tokens", 0.0) / tokens if counted else None,
            "same_weight_logprob_abs_diff": sums["gap"] / on_policy if on_policy else None,
            "tokens/computed": sum(batch.tokens for batch in batches),
            **self._objective.audit(sums),
        }

    def _examples(self, episodes: Sequence[Episode], version: int | None) -> list[Example]:
        settings, max_tokens = self._config.objective, self._config.rollout.max_tokens
        left_out = ("censored", "truncated") if settings.mask_truncated else ("censored",)
        counted = [
            episode for episode in episodes if episode.outcome not in left_out and episode.sampled_tokens
        ]
        lengths = [episode.sampled_tokens for episode in counted]
        shares = token_shares(settings.aggregation, lengths, max_tokens)
        audit_shares = token_shares("sequence", lengths, max_tokens)
        return [
            Example(
                [
                    Scored(as_indices(branch.tokens), as_indices(branch.sampled))
                    for branch in episode.branches()
                ],
                [logprob for turn in episode.turns for logprob in turn.logprobs],
                episode.advantage or 0.0,
                share,
                audit_share,
                on_policy=episode.policy_version == version,
            )
            for episode, share, audit_share in zip(counted, shares, audit_shares, strict=True)
        ]

    def _backward(self, batch: MicroBatch, recompute: bool) -> dict[str, Tensor]:
        examples, tensor = batch.examples, self._backend.tensor
        lengths = as_indices([len(example.logq) for example in examples])
        index = tensor(np.repeat(np.arange(len(examples)), lengths))
        by_episode = [(item.advantage, item.share, item.audit_share, item.on_policy) for item in examples]
        advantages, shares, audit_shares, on_policy = tensor(np.array(by_episode, dtype=np.float32)).T
        logq = tensor(np.concatenate([example.logq for example in examples], dtype=np.float32))
        sequences = [sequence for example in examples for sequence in example.sequences]
        with torch.enable_grad():
            logp = self._backend(sequences, self._config.rollout.temperature, recompute)
        tokens = Tokens(logp.detach(), logq, advantages[index], index, tensor(lengths))
        pulls, sums = self._objective.evaluate(tokens, shares[index], audit_shares[index])
        logp.backward(pulls)
        return sums | {"gap": (tokens.episode_means((tokens.logp - logq).abs()) * on_policy).sum()}

"""The learner: from episodes with advantages to one optimiser step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from groupwise.config.schema import Config
from groupwise.episodes import Episode
from groupwise.model.backend import Backend, Scored
from groupwise.model.tree import as_indices
from groupwise.model.weights import Snapshot
from groupwise.objective.aggregation import token_shares
from groupwise.objective.kl import kl_estimate, kl_slope
from groupwise.objective.objective import Objective
from groupwise.objective.surrogates import Tokens
from groupwise.training.micro_batches import Example, MicroBatch, plan_micro_batches
from groupwise.training.optimiser import Optimiser

Metrics = dict[str, float | None]

_LARGEST = "kl/max_log_ratio"


class Learner:
    def __init__(
        self, config: Config, backend: Backend, objective: Objective, reference: Snapshot | None = None
    ) -> None:
        """`reference` is the starting model, for the KL penalty."""
        self._config, self._backend, self._objective, self._reference = config, backend, objective, reference
        self._temperature = 1.0 if objective.imitates else config.rollout.temperature
        self.optimiser = Optimiser(backend.model, config.train)

    def apply(self, learning_rate: float) -> Metrics:
        norm = self.optimiser.step(learning_rate)
        return {"grad_norm": norm, "learning_rate": learning_rate, "non_finite_steps": self.optimiser.skipped}

    def accumulate(self, episodes: Sequence[Episode], version: int | None) -> Metrics:
        """Add the gradient of the step's loss to the parameters' `grad`.

        `version` is the policy version that the weights now equal, or None between two.
        """
        counted = self._examples(episodes, version)
        # Without KL, a zero advantage has a zero gradient. Such episodes stay in the denominators.
        computed = [example for example in counted if example.advantage or self._reference]
        batches, totals = self._micro_batches(computed), dict[str, Tensor]()
        for batch in batches:
            for name, value in self._backward(batch).items():
                combine = torch.maximum if name == _LARGEST else torch.add
                totals[name] = combine(totals[name], value) if name in totals else value
        sums = {name: float(value) for name, value in totals.items()}
        metrics = {
            "loss": sums.get("loss", 0.0) if counted else None,
            "tokens/computed": sum(batch.tokens for batch in batches),
        }
        if self._objective.imitates:
            return metrics
        tokens = sum(len(example.logq) for example in counted)
        if self._reference:
            metrics |= {"kl": sums["kl"] / tokens if counted else None, _LARGEST: sums.get(_LARGEST)}
        on_policy = sum(example.on_policy for example in computed)
        return metrics | {
            "clip_ratio/region_mean": sums.get("gated_tokens", 0.0) / tokens if counted else None,
            "same_weight_logprob_abs_diff": sums["gap"] / on_policy if on_policy else None,
            **self._objective.audit(sums),
        }

    @torch.no_grad()
    def surprise(self, episodes: Sequence[Episode]) -> float | None:
        """The mean of -ln p over the episodes' tokens."""
        logps = [
            self._backend(batch.sequences, 1.0)
            for batch in self._micro_batches(self._examples(episodes, None))
        ]
        return -float(torch.cat(logps).mean()) if logps else None

    def _micro_batches(self, examples: Sequence[Example]) -> list[MicroBatch]:
        return plan_micro_batches(
            examples, self._config.train.micro_batch_tokens, self._backend.shares_prefixes
        )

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
                [logprob for turn in episode.turns for logprob in turn.logprobs]
                or [0.0] * episode.sampled_tokens,
                episode.advantage or 0.0,
                share,
                audit_share,
                on_policy=episode.policy_version == version,
            )
            for episode, share, audit_share in zip(counted, shares, audit_shares, strict=True)
        ]

    def _backward(self, batch: MicroBatch) -> dict[str, Tensor]:
        examples, tensor = batch.examples, self._backend.tensor
        lengths = as_indices([len(example.logq) for example in examples])
        index = tensor(np.repeat(np.arange(len(examples)), lengths))
        by_episode = [(item.advantage, item.share, item.audit_share, item.on_policy) for item in examples]
        advantages, shares, audit_shares, on_policy = tensor(np.array(by_episode, dtype=np.float32)).T
        logq = tensor(np.concatenate([example.logq for example in examples], dtype=np.float32))
        if self._reference:
            with self._reference.in_place():
                reference_logp = self._backend(batch.sequences, self._temperature)
        with torch.enable_grad():
            recompute = batch.tokens > self._config.train.micro_batch_tokens
            logp = self._backend(batch.sequences, self._temperature, recompute)
        tokens = Tokens(logp.detach(), logq, advantages[index], index, tensor(lengths))
        pulls, sums = self._objective.evaluate(tokens, shares[index], audit_shares[index])
        if self._reference:
            log_ratio = reference_logp - tokens.logp
            pulls = pulls + self._objective.kl * kl_slope(log_ratio) * shares[index]
            sums |= {"kl": kl_estimate(log_ratio).sum(), _LARGEST: log_ratio.max()}
        logp.backward(pulls)
        return sums | {"gap": (tokens.episode_means((tokens.logp - logq).abs()) * on_policy).sum()}

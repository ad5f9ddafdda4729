"""Made-up training logs."""

import numpy as np

from groupwise.diagnose.collector import Collector
from groupwise.diagnose.diagnosis import find
from groupwise.diagnose.names import Names


def rows_of(**columns):
    """A number stands for a constant column. `a__b` is the name a/b."""
    count = max(np.size(values) for values in columns.values())
    full = {
        name.replace("__", "/"): np.broadcast_to(values, count).tolist() for name, values in columns.items()
    }
    return [
        {"step": index + 1} | {name: values[index] for name, values in full.items()} for index in range(count)
    ]


def findings(rows):
    return {finding.id: finding for finding in find(Collector(Names()).extend(rows).history("log", "jsonl"))}


def noise(generator, count, memory=0.0, heavy=False):
    """With a variance of 1, and this correlation between neighbours."""
    shocks = generator.standard_t(3, count) / 3**0.5 if heavy else generator.normal(size=count)
    values = shocks.copy()
    for index in range(1, count):
        values[index] = memory * values[index - 1] + (1 - memory**2) ** 0.5 * shocks[index]
    return values


def simulated(generator, learns, count=None, memory=None):
    """A run of right-or-wrong rewards in which nothing is amiss."""
    count = count or int(generator.choice([30, 60, 120, 300, 1000]))
    memory = generator.choice([0, 0.3, 0.6, 0.8]) if memory is None else memory
    time, groups = np.arange(count) / count, int(generator.choice([2, 8, 32]))
    progress = 1 - np.exp(-time * generator.uniform(1.5, 12)) if learns else 0 * time
    skill = (
        generator.uniform(-1.2, 0.2)
        + progress * generator.uniform(1.2, 2.5)
        + 0.25 * noise(generator, count, memory)
    )
    rights = generator.binomial(8, 1 / (1 + np.exp(-skill[:, None] - generator.normal(size=(count, groups)))))
    tied = np.isin(rights, (0, 8)).mean(axis=1)

    def wavering(spread):
        return np.exp(spread * noise(generator, count, memory))

    return rows_of(
        reward=rights.mean(axis=1) / 8,
        reward_std=np.sqrt(rights * (8 - rights) / 56).mean(axis=1),
        frac_reward_zero_std=tied,
        grad_norm=0.3 * np.sqrt(1 - tied) * wavering(0.5) + 1e-4,
        kl=generator.uniform(0.005, 0.25) * time * wavering(0.4),
        entropy=(1 - 0.8 * progress) * wavering(0.15),
        completion_length=300 * (1 + generator.uniform(-0.5, 0.8) * progress) * wavering(0.15),
        loss=0.01 * noise(generator, count),
    )

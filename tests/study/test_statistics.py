import numpy as np
import pytest
from scipy import stats

from groupwise.study.statistics import Effect, problem_bootstrap

# The deviations of the effect between seeds and between problems, in logits.
WORLDS = [(0, 0), (0.5, 0), (0, 1.5), (0.3, 1), (1, 0.5)]


def right_or_wrong(generator, seeds, problems, between_seeds, between_problems):
    """Paired differences of 0 and 1 scores. Everything is symmetric about 0 in logits, so the truth is 0."""
    difficulty = generator.normal(0, 2, problems)
    effect = generator.normal(0, between_seeds, (seeds, 1)) + generator.normal(0, between_problems, problems)
    arm, baseline = (generator.logistic(size=(seeds, problems)) < difficulty + shift for shift in (effect, 0))
    return arm.astype(float) - baseline


def coverage(seeds, world, trials=2000):
    generator = np.random.default_rng(0)
    intervals = (Effect.of(right_or_wrong(generator, seeds, 256, *world)).interval() for _ in range(trials))
    return sum(low <= 0 <= high for low, high in intervals) / trials


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize("world", WORLDS, ids=str)
def test_the_interval_covers_the_truth(seeds, world):
    assert coverage(seeds, world) >= 0.93


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize(("problems", "flips"), [(256, 0.01), (64, 0.05), (20, 0.2)])
def test_it_covers_the_truth_where_the_arms_differ_on_few_problems(seeds, problems, flips):
    draws = np.random.default_rng(0).choice(
        [-1.0, 0, 1], (2000, seeds, problems), p=[flips / 2, 1 - flips, flips / 2]
    )
    assert np.mean([low <= 0 <= high for low, high in (Effect.of(draw).interval() for draw in draws)]) >= 0.93


def test_it_is_not_so_wide_that_it_says_nothing_and_one_seed_gets_none():
    generator = np.random.default_rng(1)
    found = sum(
        Effect.of(right_or_wrong(generator, 5, 256, 0.1, 0.5) + 0.1).interval()[0] > 0 for _ in range(200)
    )
    assert found > 180
    assert Effect.of(np.ones((1, 256))) is None


def test_without_variation_between_problems_it_is_students_interval_with_bonferroni():
    by_seed = np.array([0.02, 0.08, 0.05])
    effect = Effect.of(np.repeat(by_seed[:, None], 10, axis=1))
    assert effect.interval(4) == pytest.approx(
        tuple(stats.ttest_1samp(by_seed, 0).confidence_interval(1 - 0.05 / 4))
    )
    needed = effect.seeds_needed(1)
    assert [stats.t.ppf(0.975, count - 1) * 0.03 / count**0.5 < 0.05 for count in (needed - 1, needed)] == [
        False,
        True,
    ]


def test_no_number_of_seeds_makes_up_for_too_few_problems():
    assert Effect.of(np.array([[1, -1, 1, 0.0]] * 2)).seeds_needed(1) is None


def test_the_bootstrap_over_problems_is_scipys():
    differences = right_or_wrong(np.random.default_rng(2), 2, 256, 0.3, 1)
    theirs = stats.bootstrap(
        [differences.mean(axis=0)], np.mean, method="percentile", rng=0
    ).confidence_interval
    assert problem_bootstrap(differences) == pytest.approx(tuple(theirs), abs=0.005)

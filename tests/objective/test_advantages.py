import pytest

from groupwise.episodes import Group
from groupwise.objective.advantages import with_advantages
from tests import tiny

KINDS = ["grpo", "centered", "rloo"]


def advantages(rewards, kind):
    episodes = [tiny.episode(reward=r, outcome="censored" if r is None else "completed") for r in rewards]
    return [episode.advantage for episode in with_advantages(Group(0, tuple(episodes)), kind).episodes]


def test_a_missing_reward_is_out_of_the_baseline_and_is_not_the_winner():
    assert advantages([-1, -3, None], "centered") == [1, -1, None]
    assert advantages([-1, -3, None], "rloo") == [2, -2, None]
    assert advantages([-1, -3, None], "grpo")[0] == pytest.approx(1 / (2**0.5 + 1e-6), rel=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rewards", [[0.7] * 6, [4, 4], [9], [0.1 + 0.2, 0.3]])
def test_equal_rewards_and_lone_episodes_get_exactly_zero(kind, rewards):
    assert advantages(rewards, kind) == [0] * len(rewards)


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_sums_to_zero(kind):
    values = advantages([0, 1, 1], kind)
    assert values[0] < 0
    assert sum(values) == pytest.approx(0, abs=1e-12)

from dataclasses import replace

from groupwise.episodes import Branch, Turn
from tests import tiny


def test_turns_extend_the_sampled_ids_and_a_rewritten_history_branches():
    turns = (
        Turn((1, 2), (3, 4), (-1, -1), 5),
        Turn((5,), (6,), (-1,), 4, parent=0, parent_tokens=4),
        Turn((7,), (8, 9), (-1, -1), 6, parent=1, parent_tokens=3),
        Turn((), (10,), (-1,), 6, parent=1, parent_tokens=6),
    )
    episode = replace(tiny.episode(), turns=turns)
    assert episode.branches() == [
        Branch((1, 2, 3, 4, 5, 6), (2, 3, 5)),
        Branch((1, 2, 3, 7, 8, 9), (4, 5)),
        Branch((1, 2, 3, 4, 5, 6, 10), (6,)),
    ]
    assert (episode.sampled_tokens, episode.policy_version) == (6, 4)

"""Saying early why a run cannot learn."""

import logging
from collections.abc import Sequence

from groupwise.config.schema import Config
from groupwise.episodes import Episode, Group
from groupwise.errors import suggest
from groupwise.rewards.selection import BUILT_IN, Rewards, returned_by_the_episode
from groupwise.rewards.verdicts import logged

log = logging.getLogger(__name__)


def first_batch_warnings(groups: Sequence[Group], config: Config) -> list[str]:
    scored = [episode for group in groups for episode in group.scored]
    warnings = []
    if scored and all(episode.outcome == "truncated" for episode in scored):
        longest = max(episode.sampled_tokens for episode in scored)
        setting = "rollout.max_tokens" if longest >= config.rollout.max_tokens else "rollout.max_context"
        if all(episode.was_cut_short for episode in scored):
            setting = f"the limit ({scored[0].details})"
        effect = (
            ", and objective.mask_truncated leaves them all out" if config.objective.mask_truncated else ""
        )
        warnings.append(
            f"Every reply of the first batch was truncated, at {longest} tokens or fewer{effect}. "
            f"Raise {setting}, or set rollout.stop."
        )
    unanswered = [
        episode for episode in scored if str(logged(episode.extra, "reason")).startswith("no answer")
    ]
    if 2 * len(unanswered) > len(scored):
        warnings.append(
            f"No answer was found in {len(unanswered)} of the first {len(scored)} replies "
            f"({logged(unanswered[0].extra, 'reason').partition(': ')[2]}). Raise rollout.max_tokens, or "
            'ask for the form in task.system_prompt, such as "Put your final answer in \\boxed{}."'
        )
    if scored and all(group.tied for group in groups):
        rewards = {episode.reward for episode in scored}
        which = f"every reward is {scored[0].reward:g}" if len(rewards) == 1 else "equal rewards within each"
        warnings.append(
            f"Every group of the first batch is tied ({which}), so it teaches nothing. Check the reward "
            "against the replies in rollouts/, raise rollout.group_size or rollout.temperature, or use "
            "problems that the model sometimes solves."
        )
    return warnings


def check_returned_scores(episodes: Sequence[Episode], rewards: Rewards) -> None:
    """A name in the config that the episode function never returns is most likely misspelt."""
    finished = [episode for episode in episodes if not episode.censored and not episode.was_cut_short]
    names = list(dict.fromkeys(name for episode in finished for name in episode.returned))
    for reward in rewards.training if finished else ():
        if reward.function is returned_by_the_episode and reward.name not in names:
            log.warning(
                "rewards.%s has no function, and the episode function returned no such score. %s",
                reward.name,
                suggest(reward.name, [*names, *BUILT_IN]),
            )

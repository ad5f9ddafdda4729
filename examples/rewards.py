"""A reward function in TRL's calling convention, for custom-reward.toml."""


def brevity(completions, most_words, log_metric, **columns):
    """From 1 for no words to 0 for `most_words` or more."""
    counts = [len(completion.split()) for completion in completions]
    log_metric("words", sum(counts) / len(counts))
    return [max(0.0, 1 - count / most_words) for count in counts]

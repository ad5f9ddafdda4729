from pathlib import Path


def train(config: Path, /, *overrides: str) -> int:
    """Train a model with GRPO.

    Example: groupwise train examples/addition.toml train.steps=4 objective.surrogate=dppo

    Args:
        config: A TOML or YAML file.
        overrides: KEY=VALUE pairs that replace the file's values.
    """
    from groupwise.config.loading import load_config
    from groupwise.training import api

    run = api.train(load_config(config, overrides))
    print(run.folder)
    return 0 if run.status == "completed" else 1

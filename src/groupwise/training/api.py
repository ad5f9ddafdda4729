"""`groupwise.train`."""

from collections.abc import Callable
from typing import Any

from groupwise.config.loading import ConfigSource, load_config
from groupwise.rewards.selection import Functions, select_rewards
from groupwise.runs.launch_log import LaunchLog
from groupwise.runs.run import Run
from groupwise.runs.writer import RunWriter, refuse_existing
from groupwise.tasks.task import Rows, load_task
from groupwise.training.progress import Progress


def train(
    config: ConfigSource,
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    rewards: Functions = (),
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> Run:
    """Train a model, and return its run.

    Args:
        config: The path of a TOML or YAML file, a dict of the same shape, or a `Config`.
        data: Rows to train on, in place of `task.data`.
        eval_data: Rows to evaluate on, in place of `task.eval_data`.
        rewards: Reward functions in TRL's calling convention, beside those of the config.
        on_step: Called with each step's row of metrics.

    Raises `UsageError` for a mistake in the input and `RunError` if the work fails. After an interrupt it
    returns the run so far, with the status "interrupted".
    """
    progress, launch_log = Progress(), LaunchLog()
    with progress.showing(), launch_log.recording():
        settings = load_config(config)
        refuse_existing(settings.out)
        task = load_task(settings.task, data, eval_data)
        columns = set.intersection(*({*part[0].columns} for part in (task.train, task.held_out) if part))
        chosen = select_rewards(settings, rewards, task.grader, columns)

        # Importing torch takes seconds, which a mistake found above need not wait for.
        from groupwise.training.inputs import Inputs
        from groupwise.training.session import launch

        inputs = Inputs.check(settings, task, chosen)
        writer = RunWriter.create(settings.out, launch_log)
        launch(inputs, writer, progress, on_step)
    return Run(writer.folder)

"""One launch of a run: from checked inputs to a folder whose status says how it ended."""

import logging
from contextlib import closing

from groupwise.errors import UsageError, first_line
from groupwise.runs.writer import RunWriter
from groupwise.training.inputs import Inputs
from groupwise.training.loop import OnStep, Trainer
from groupwise.training.policy import Policy
from groupwise.training.progress import Progress

log = logging.getLogger(__name__)


def launch(inputs: Inputs, writer: RunWriter, progress: Progress, on_step: OnStep | None) -> None:
    """Train. An interrupt ends the run quietly; any other exception is recorded and raised again."""
    trainer = None
    try:
        writer.update(**inputs.record())
        policy = Policy.load(inputs)
        trainer = Trainer(inputs, policy, writer, progress, on_step)
        startup = policy.startup
        writer.update(
            max_steps=trainer.plan.steps,
            backend=startup.backend.name,
            exact=startup.why_inexact is None,
            startup_check_error=startup.error,
        )
        with closing(policy.runner):
            try:
                trainer.run()
            finally:
                if trainer.step:
                    writer.save_model(lambda folder: inputs.source.save(startup.backend.model, folder))
    except KeyboardInterrupt:
        log.warning("Interrupted after step %d.", trainer.step if trainer else 0)
        writer.finish("interrupted")
    except BaseException as error:
        if isinstance(error, UsageError) and not (trainer and trainer.step):
            writer.discard()  # nothing was learnt, and the mended command should find its folder free
        else:
            log.error("The run failed.", exc_info=error, extra={"file_only": True})
            writer.finish("failed", first_line(error))
        raise
    else:
        writer.finish("completed")

import json

import pytest

from groupwise import Run, RunError, UsageError
from groupwise.runs.files import atomically


def test_a_row_that_is_still_being_written_is_not_read(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "status": "running"}))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "rew')
    run = Run(tmp_path)
    assert (run.metrics, run.evals, run.rollouts, run.model_path) == ([{"step": 1}], [], [], None)


def test_other_folders_and_newer_formats_are_refused(tmp_path):
    with pytest.raises(UsageError, match="not a run folder"):
        Run(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UsageError, match="Upgrade"):
        Run(tmp_path)


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    def fail():
        with atomically(tmp_path / "file") as draft:
            draft.write_text("half")
            raise OSError("disk full")

    (tmp_path / "file").write_text("old")
    with pytest.raises(RunError, match="disk full"):
        fail()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]

import logging
from pathlib import Path

import pytest
import torch

from groupwise.config.loading import load_config
from tests import tiny


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), initializer_range=0.05)


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def configure(model_folder):
    """A small config, changed by KEY=VALUE overrides."""
    base = {
        "model": {"name": model_folder, "device": "cpu"},
        "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 8},
        "train": {"steps": 2, "learning_rate": 1e-3},
    }
    return lambda *overrides: load_config(base, overrides)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def messages(caplog):
    """What groupwise logged outside a run."""
    caplog.set_level(logging.INFO, "groupwise")
    return caplog


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the folder of public sample files is not beside this checkout")
    return folder

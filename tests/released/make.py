"""Writes the stored files and the public names of a release: `python -m tests.released.make`.

Run it when a format version is first released. What it has written is never changed afterwards.
"""

import contextlib
import inspect
import json
import shutil
import sys
from pathlib import Path

from groupwise import Run, cli
from groupwise.runs.files import FORMAT_VERSION
from tests import tiny, toy
from tests.released.surface import surface

CONFIG = """model = { name = "model", device = "cpu" }
task = { data = "data.jsonl", episode = "mine.py:talk" }
rewards.vowels = "mine.py:vowels"
rollout = { prompts = 2, group_size = 3, max_tokens = 6, max_lag = 1 }
objective.kl = 0.01
train = { steps = 2, learning_rate = 1e-2 }
"""
STUDY = """[study]
seeds = [1]
arms.ppo = {}
arms.dppo = { objective.surrogate = "dppo" }
"""
COMMANDS = (
    "train config.toml out=run",
    "train config.toml out=lora-run model.lora.rank=2",
    "study study.toml out=study",
    "fidelity score model corpus.txt --ctx 16 --windows 4 --top-k 8 --out reference.npz",
    "fidelity score run corpus.txt --ctx 16 --windows 4 --top-k 8 --out trained.npz",
    "archive create run archive --optimiser",
)


def _command(line):
    sys.argv = ["groupwise", *line.split()]
    assert cli.run(sys.argv[1:]) == 0


def _write():
    tiny.save("model", hidden_size=8, intermediate_size=8, head_dim=4, num_hidden_layers=1)
    Path("mine.py").write_text("\n\n".join(map(inspect.getsource, (toy.vowels, toy.talk))))
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in toy.ROWS))
    Path("corpus.txt").write_text(" ".join(row["prompt"] for row in toy.ROWS))
    Path("config.toml").write_text(CONFIG)
    Path("study.toml").write_text(CONFIG.replace("steps = 2,", "steps = 2, save_every = 0,") + STUDY)
    for line in COMMANDS:
        _command(line)
        # Pages are drawn from the rest, and are larger than all of it.
        for path in [*Path().rglob("report.html"), *Path().rglob(".lock")]:
            path.unlink()
    Path("read.json").write_text(
        json.dumps({name: getattr(Run("run"), name) for name in ("metrics", "evals", "rollouts")})
    )


def main():
    here, scratch = Path(__file__).parent, Path(f"/tmp/format-{FORMAT_VERSION}")  # runs record their paths
    scratch.mkdir()
    with contextlib.chdir(scratch):
        _write()
    shutil.copytree(scratch, here / scratch.name)
    shutil.rmtree(scratch)
    (here / scratch.name / "surface.json").write_text(json.dumps(sorted(surface()), indent=0) + "\n")


if __name__ == "__main__":
    main()

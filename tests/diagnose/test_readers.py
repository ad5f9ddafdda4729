import csv
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from groupwise.diagnose.names import Names
from groupwise.diagnose.readers import paths
from tests.logs import rows_of

REWARDS = [0.125, 0.25, 0.5, 0.375, 0.75, 0.625]
STEPS = [10, 20, 30, 40, 50, 60]
ROWS = [
    {"step": step, "loss": 0.0, "grad_norm": math.nan if step == 20 else 1.5, "reward": reward}
    for step, reward in zip(STEPS, REWARDS, strict=True)
]
# Killed at step 40 and resumed from 20, with an evaluation.
RESUMED = [
    *ROWS[:2],
    *(row | {"reward": 9} for row in ROWS[2:4]),
    *ROWS[2:],
    {"step": 60, "eval_reward": 0.5},
]


def state(rows=RESUMED):
    return json.dumps(
        {"best_metric": None, "log_history": [*rows, {"step": 60, "train_loss": 3.0}]}, indent=2
    )


def lines(rows=RESUMED):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(delimiter=",", empty="", mark="."):
    names = ["step", "loss", "grad_norm", "reward", "eval_reward"]
    rows = [["Step", "Train/Loss", "train/grad_norm", "Reward (mean)", "eval/reward"]]
    rows += [[str(row.get(name, empty)).replace(".", mark) for name in names] for row in RESUMED]
    return "".join(delimiter.join(row) + "\r\n" for row in rows)


def trl_console(quoted):
    text = ""
    for row in RESUMED:
        shown = {key: str(value) if quoted else value for key, value in row.items() if key != "step"} | {
            "epoch": 0.1
        }
        text += f"\r 50%|##   | {row['step']}/100 [00:10<00:10]\rProcessed prompts: 100%|##| 8/8 [00:01]\n"
        text += f"reply: {{'step': 3, 'reward': 99}} \xff\n\x1b[A{shown}\n"
    return text + "{'loss': 0.0, 'reward': 0.1"


def verl_console():
    names = {
        "loss": "actor/pg_loss",
        "grad_norm": "actor/grad_norm",
        "reward": "critic/score/mean",
        "eval_reward": "val-core/gsm8k/acc/mean@1",
    }
    rows = (
        " - ".join(f"{names[key]}:np.float64({value})" for key, value in row.items() if key != "step")
        for row in RESUMED
    )
    text = "".join(
        f"\x1b[36m(TaskRunner pid=1)\x1b[0m step:{row['step']} - {line}\n"
        for row, line in zip(RESUMED, rows, strict=True)
    )
    return "{'actor': {'loss': 1, 'kl': 2}}\n" + text + "step:70 - critic/score/mean:0."


def swift():
    return lines(
        {"global_step/max_steps": f"{row['step']}/60"} | {key: row[key] for key in row if key != "step"}
        for row in RESUMED
    )


FORMS = {
    "trainer_state": state(),
    "trainer_state cut off": state()[:-30],
    "list": json.dumps(RESUMED),
    "jsonl": lines() + '{"step": 70, "rew',
    "jsonl with a torn row inside": lines(RESUMED[:3]) + '{"step": 4\n' + lines(RESUMED[3:]),
    "nested jsonl": lines(
        {"step": row["step"], "data": {"train": row}} if "loss" in row else row for row in RESUMED
    ),
    "ms-swift": swift(),
    "csv": table() + "70,0.0",
    "csv with NaN for nothing": table(empty="NaN"),
    "csv from a German spreadsheet": "My run;;;;\r\n" + table(";", mark=","),
    "tsv": table("\t"),
    "long csv": "step,tag,value\n"
    + "".join(f"{row['step']},{key},{row[key]}\n" for row in RESUMED for key in row if key != "step"),
    "trl console": trl_console(False),
    "trl console of strings": trl_console(True),
    "verl console": verl_console(),
}


def check(history):
    assert (history.raw["reward"].steps.tolist(), history.raw["reward"].values.tolist()) == (STEPS, REWARDS)
    assert np.isnan(history.raw["grad_norm"].values).tolist() == [step == 20 for step in STEPS]
    assert (history.raw["held_out"].steps.tolist(), history.raw["loss"].values.any(), history.steps) == (
        [60],
        False,
        60,
    )


def read(path, *mapped):
    return paths.read_paths([Path(path)], Names.parse(mapped))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_history_whatever_its_name(form, encoding):
    Path("log.txt").write_bytes(FORMS[form].encode(encoding))
    check(*read("log.txt"))


@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboard_events_as_tensorboard_writes_them(new_style):
    for part, rows in enumerate([RESUMED[:4], RESUMED[4:]]):
        with SummaryWriter("out/runs/today", filename_suffix=f".{part}") as writer:
            writer.add_text("args", "text")
            for row in rows:
                for key in row.keys() - {"step"}:
                    tag = "eval/reward" if key == "eval_reward" else f"train/{key}"
                    writer.add_scalar(
                        tag,
                        row[key],
                        row["step"],
                        new_style=new_style,
                        double_precision=new_style and key == "loss",
                    )
            writer.add_scalar("train/reward", 7, 70 if part else 41)
    last = max(Path("out/runs/today").iterdir())
    last.write_bytes(last.read_bytes()[:-5])
    check(*read("out"))


def test_a_folder_gives_its_newest_checkpoint_and_a_folder_of_folders_each():
    for run in ("a", "b"):
        for step, rows in ((9, ROWS[:1]), (60, RESUMED)):
            (folder := Path(f"all/{run}/checkpoint-{step}")).mkdir(parents=True)
            (folder / "trainer_state.json").write_text(state(rows))
    first, _ = read("all")
    check(first)


def test_a_table_sorted_backwards_and_an_export_of_several_runs():
    with Path("w.csv").open("w", newline="") as file:
        header = [
            "Step",
            *(f"{run} - train/reward{twin}" for run in ("a - 1", "b") for twin in ("", "__MIN", "__MAX")),
        ]
        rows = [
            [step, reward, 0, 1, *([1 - reward] if step < 40 else [""]) * 3]
            for step, reward in zip(STEPS, REWARDS, strict=True)
        ]
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([header, *rows[::-1]])
    found = {history.name: history.raw["reward"].values.tolist() for history in read("w.csv")}
    assert found == {"a - 1": REWARDS, "b": [0.875, 0.75, 0.5]}


@pytest.mark.parametrize(
    "text",
    [
        lines(
            {"step": step, "reward": reward + side}
            for step, reward in enumerate(REWARDS, 1)
            for side in (-1, 1)
        ),
        lines(
            {"epoch": index // 3, "step": index % 3 + 1, "reward": reward}
            for index, reward in enumerate(REWARDS)
        ),
        lines(
            [
                *(
                    {"global_step/max_steps": f"{step}/6", "reward": reward}
                    for step, reward in enumerate(REWARDS, 1)
                ),
                {"global_step": 3},
                {"global_step": 6},
            ]
        ),
        json.dumps({"history": {"rewards": REWARDS, "eval_acc": [0, 1]}}),
        '{"lr": 1}\n' + "".join(f"{ {'loss': 0, 'reward': reward} }\n" for reward in REWARDS),
        "```csv\nreward;length\n"
        + "".join(f"{str(reward).replace('.', ',')};1 024\n" for reward in REWARDS)
        + "```\n",
    ],
    ids=["a row an episode", "steps an epoch", "summary rows", "columns", "a config first", "pasted"],
)
def test_no_row_is_lost(text):
    Path("log").write_text(text)
    (history,) = read("log")
    assert (history.raw["reward"].steps.tolist(), history.raw["reward"].values.tolist(), history.remarks) == (
        [*range(1, 7)],
        REWARDS,
        [],
    )


def test_runs_in_one_file_are_told_apart_and_what_is_left_out_is_said():
    Path("log").write_text(
        lines(row | {"seed": seed} for seed in (1, 2) for row in [*RESUMED, {"step": 70, "reward": "n/a"}])
    )
    first, second = read("log")
    check(second)
    assert (first.name, [remark[:12] for remark in first.remarks]) == (
        "seed 1",
        ["2 steps came", "1 values are"],
    )


def test_unknown_names_can_be_mapped_and_what_is_missing_is_said(command):
    Path("x.jsonl").write_text(lines(rows_of(gain=np.linspace(0.1, 0.9, 30), style=0)))
    status, _, err = command("diagnose", "x.jsonl")
    assert (status, "gain" in err, "--map" in err) == (2, True, True)
    out = command("diagnose", "x.jsonl", "--map", "reward=gain", "--map", "rewards/form=style")[1]
    assert out.startswith("This run is learning.\n")
    assert all(words in out for words in ("dead-reward", "kl-blowup (kl)"))
    assert (
        'Did you mean "gain"'
        in command("diagnose", "x.jsonl", "--map", "reward=gian", "--map", "kl=style")[2]
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "holds no metrics"),
        (b"Hello, this is prose.\nAnd more.\n", "no metric"),
        (b'{"log_history": []}', "no metric"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"step": 1, "a": ' + b"[" * 100_000, "nested too deeply"),
        (b'{"reward": 1}\n' + b"{\n" * 100_000, "is damaged"),
        (b"\x1f\x8b\x08", "compressed"),
        (bytes(range(256)) * 50, "log.txt"),
        (b" " * 300_000, "larger than"),
    ],
    ids=range(9),
)
def test_what_is_no_log_is_refused(command, monkeypatch, content, words):
    monkeypatch.setattr(paths, "MAX_BYTES", 250_000)
    Path("log.txt").write_bytes(content)
    status, _, err = command("diagnose", "log.txt")
    assert (status, words in err) == (2, True), err


def test_it_needs_no_torch_and_a_logs_names_stay_text():
    Path("x.jsonl").write_text(lines(rows_of(reward=np.ones(9), **{"rewards/\x1b[31m{rate}": 0})))
    code = (
        "import sys; from groupwise.cli import run; run(['diagnose', 'x.jsonl']); run(['report', "
        "'x.jsonl']); assert 'torch' not in sys.modules"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert ("\x1b" in out, "\\x1b[31m{rate}" in out, Path("report.html").exists()) == (False, True, True)

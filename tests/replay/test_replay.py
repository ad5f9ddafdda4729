import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import groupwise
from groupwise import Censored, Run
from tests.server import says
from tests.toy import ROWS, play, talk, train, vowels

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def replay(command):
    def run(*arguments, status=0):
        result = command("replay", *arguments, "--json")
        assert result[0] == status, result[2]
        return json.loads(result[1]) | {"said": result[2]}

    return run


def records(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and "replays" not in path.parts
    }


def test_the_same_rewards_change_nothing_even_after_an_edit_and_a_mended_one_changes_what_it_should(
    command, replay
):
    Path("helper_of_r.py").write_text("LETTERS = 'aeiou'\n")
    source = (
        "from helper_of_r import LETTERS\ndef vowels(completions, trainer_state):\n    return [sum(c in "
        "LETTERS for c in text) + trainer_state.epoch for text in completions]\n"
    )
    Path("r.py").write_text(source)
    command(
        "train",
        "c.toml",
        "train.steps=4",
        "train.updates_per_batch=2",
        "rollout.refill=1",
        "rewards.length={}",
    )
    before, run = records("o"), Run("o")
    Path("r.py").write_text(source.replace("c in LETTERS", "c == 'a'"))
    same = replay("o")
    assert (same["episodes"], same["changed"], same["held_out"]["changed"]) == (len(run.rollouts), [], [])
    assert all(words in same["said"] for words in ("whoever made the run", "has changed since"))
    mended = replay("o", "rewards.r.function=r.py:vowels")
    changed = {
        (item["group"], item["sample"])
        for item in mended["changed"]
        if item["before"]["reward"] != item["after"]["reward"]
    }
    assert changed == {
        (row["group"], row["sample"])
        for row in run.rollouts
        if set(row["messages"][-1]["content"]) & set("eiou")
    }
    assert any(
        item["before"]["reward"] == item["after"]["reward"] for item in mended["changed"]
    )  # only its advantage
    assert (records("o"), len(list(Path("o/replays").iterdir()))) == (before, 2)
    copies = {path.name: path.read_bytes() for path in Path("o/inputs").glob("*/*/*.*")}
    assert all(copies[name] == Path(name).read_bytes() for name in ("helper_of_r.py", "d.jsonl"))


def test_a_reward_that_does_not_repeat_fails_the_check_and_held_out_scores_follow(command, replay):
    Path("r.py").write_text(
        "import os\ndef vowels(completions):\n    return [os.path.exists('later')] * len(completions)\n"
    )
    command("train", "c.toml")
    Path("later").touch()
    result = replay("o", "--where", "step=2", "--where", "sample=0", status=1)
    assert (result["episodes"], len(result["changed"])) == (2, 8)
    assert result["held_out"]["scores"] == [
        {"step": 0, "before": 0, "after": 0},
        {"step": 2, "before": 0, "after": 1},
    ]
    assert "16 changed (16 rewards, 0 advantages)" in command("replay", "o")[1]


def test_cut_off_verdicts_are_asked_again_only_on_request_and_own_scores_stay(configure, replay, serve):
    def judge(body, _):
        is_cut = json.loads(body["messages"][1]["content"])["files"]["n"] == "1" and body["max_tokens"] < 50
        return says("0.5", "length" if is_cut else "stop")

    async def episode(problem, rollout):
        (rollout.folder / "n").write_text(str(rollout.sample))
        await talk(problem, rollout, 9 if rollout.sample == 2 else 1)
        if rollout.sample == 3:
            raise Censored
        return rollout.sample + 1

    server = serve(judge)
    settings = (
        f'outside.judge={{base_url="{server.url}", max_tokens=9}}',
        'rewards.judge={rubric="Good?", files="n"}',
    )
    play(configure("out=o", "rollout.max_turns=2", *settings), episode)
    server.requests.clear()
    result = replay("o")
    assert (result["changed"], list(result["not_replayable"]), server.requests) == (
        [],
        ["judge", "episode"],
        [],
    )
    result = replay("o", "outside.judge.max_tokens=99", "--where", "reason=judge", "--allow-outside")
    assert (
        result["episodes"],
        len(server.requests),
        len(Path("o/replays/files-1/ledger.jsonl").read_text().splitlines()),
    ) == (4, 4, 4)
    first = [item["after"] for item in result["changed"] if item["group"] == 0]
    assert [(item["reward"], round(item["advantage"], 3)) for item in first] == [
        (1.5, 0),
        (2.5, 1),
        (0.5, -1),
    ]


def test_functions_from_python_replay_if_they_can_be_loaded_and_are_marked_if_not(configure, replay):
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    run = train(
        configure(),
        {
            "local": lambda completions: [len(item[0]["content"]) for item in completions],
            "right": groupwise.math_reward,
        },
        rows,
    )
    result = replay(run.folder)
    assert (result["changed"], list(result["not_replayable"])) == ([], ["local"])
    assert len(replay(run.folder, "rewards.local.weight=2")["changed"]) >= 14
    assert (
        replay(groupwise.train(configure("task.name=addition", "eval.problems=3")).folder)["not_replayable"]
        == {}
    )


@pytest.mark.parametrize(
    "settings", [[], ["model.lora.rank=2", "objective.kl=0.1", "rollout.max_lag=1", "rollout.refill=1"]]
)
def test_the_step_after_a_checkpoint_has_the_logged_gradient_norm(configure, replay, settings):
    run = train(
        configure("train.steps=6", "train.updates_per_batch=2", "train.save_every=2", *settings), [vowels]
    )
    for checkpoint in (0, 4):
        found = replay(run.folder, "--checkpoint", checkpoint)["gradient"]
        assert found["recomputed"] == pytest.approx(run.metrics[checkpoint]["grad_norm"], rel=1e-5)
        assert found["recomputed"] > 0
    shutil.rmtree(run.folder / "checkpoint-4")
    (run.folder / "checkpoint-2").rename(run.folder / "checkpoint-4")
    assert not replay(run.folder, "--checkpoint", 4, status=1)["gradient"]["agrees"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train.steps=9"], "samples nothing"),
        (["--where", "outcom=x"], 'Did you mean "outcome"'),
        (["--checkpoint", 1], "step 0, 2 only"),
        (["--checkpoint", 2], "no step after"),
    ],
)
def test_mistakes_are_named(command, arguments, words):
    command("train", "c.toml")
    status, _, err = command("replay", "o", *arguments)
    assert (status, words in err) == (2, True)


def test_a_package_a_longer_resume_and_a_lost_file(command):
    Path("pack_of_r").mkdir()
    Path("pack_of_r/__init__.py").write_text("SCALE = 2\n")
    source = (
        "from . import SCALE\ndef f(completions, trainer_state):\n    return [SCALE * len(set(text)) + "
        "trainer_state.max_steps for text in completions]\n"
    )
    Path("pack_of_r/rew.py").write_text(source)
    for steps in (2, 4):
        assert (
            command("train", "c.toml", "rewards.r=pack_of_r.rew:f", f"train.steps={steps}", "--resume")[0]
            == 0
        )
    shutil.rmtree("pack_of_r")
    before, arguments = records("o"), [sys.executable, "-m", "groupwise", "replay", "o"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("nothing changed"), "replayable" in result.stdout) == (
        0,
        2,
        False,
    ), result.stderr
    assert records("o") == before
    Path("o/rollouts/batch-000002.parquet").unlink()
    status, _, err = command("replay", "o")
    assert (status, "such as step 3" in err) == (1, True)


def test_a_reward_that_compares_a_group_sees_those_that_a_kept_one_censored(configure, replay):
    Path("g.py").write_text("def size(completions):\n    return [len(completions)] * len(completions)\n")
    run = train(
        configure("rewards.size=g.py:size", "eval.problems=0"), {"later": lambda completions: [None, 1, 2, 3]}
    )
    assert (replay(run.folder)["changed"], run.rollouts[1]["reward"]) == ([], 5)


def test_a_reasoning_gym_run_is_graded_again(configure, replay):
    run = groupwise.train(configure("task={name='reasoning-gym:chain_sum', holdout=2, options={problems=8}}"))
    result = replay(run.folder)
    assert (result["changed"], result["not_replayable"]) == ([], {})


def test_a_scaled_reward_changes_no_advantage(command, project):
    command("train", "c.toml")
    paid = sum(row["reward"] != 0 for row in Run("o").rollouts)
    assert f"{paid} changed ({paid} rewards, 0 advantages)" in command("replay", "o", "rewards.r.weight=2")[1]

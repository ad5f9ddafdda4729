import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from groupwise import Censored, Run
from groupwise.diagnose.rollouts import ends_in_a_loop
from groupwise.episodes import Episode, Group, Problem
from groupwise.runs.episode_table import write_episodes
from tests.toy import ROWS, play, train

ATTACK = "</script><img src=x onerror=\"document.title='hacked'\"><!-- \x1b[2J"


def nothing(completions):
    return [0] * len(completions)


def test_findings_appear_live_once_and_a_critical_one_can_stop_the_run(configure, capsys):
    config = configure(
        "out=o", "train.steps=30", "train.stop_on_critical=true", "eval.problems=0", "rollout.max_tokens=2"
    )
    run = train(config, [nothing])
    err = capsys.readouterr().err
    assert (
        run.status,
        len(run.metrics),
        err.count("Warning: zero-variance:"),
        err.count("zero-variance (critical)"),
    ) == ("stopped", 20, 1, 1)
    assert "rollout.group_size" in err
    assert train(config, [nothing], resume=True).status == "completed"
    assert "zero-variance" not in capsys.readouterr().err


def test_the_rollouts_show_what_is_never_solved_or_never_answered(configure, command):
    def solved(completions, answer):
        return [float(gold == "0") for gold in answer]

    run = train(
        configure("task={holdout=0, order='file'}", "rewards.math.weight=0", "eval.metric=solved"), [solved]
    )
    notes = {
        note["id"]: note for note in json.loads(command("diagnose", run.folder, "--json")[1])[0]["notes"]
    }
    assert (notes["always-solved"]["share"], notes["never-solved"]["share"]) == (0.25, 0.75)
    assert "say 0" in notes["always-solved"]["text"]
    missing = [row["extra"]["math/reason"].startswith("no answer") for row in run.rollouts]
    assert notes["answer-not-found"]["share"] == sum(missing) / len(missing)


def test_a_loop_is_a_tail_that_repeats():
    assert ends_in_a_loop([9, 8, *[1, 2, 3] * 10, 1])
    assert not ends_in_a_loop([*[1, 2, 3] * 10, 4])
    assert not ends_in_a_loop([5, 0, 0, 0, 0, 0, 0])


def test_held_out_scores_are_compared_problem_by_problem(configure, command):
    def later(completions, trainer_state):
        return [float(trainer_state.global_step == 2)] * len(completions)

    run = train(configure(), [later], eval_data=ROWS[:10])
    finding = json.loads(command("diagnose", run.folder, "--json")[1])[0]["findings"][0]
    assert (finding["id"], finding["metric"]) == ("learning", "accuracy")


@pytest.fixture
def browser():
    if not (
        program := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page, faults = playwright.chromium.launch(executable_path=program).new_page(), []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url),
        )
        yield page
    assert faults == []


@pytest.mark.report
def test_the_page_filters_transcripts_and_shows_text_as_text(configure, command, browser):
    async def episode(problem, rollout):
        await rollout.chat(ATTACK)
        if rollout.sample == 3:
            raise Censored(ATTACK)
        return {ATTACK: rollout.sample, "zero": 0}

    run = play(configure("out=a", "train.steps=12"), episode)
    browser.goto((run.folder / "report.html").as_uri())
    assert all(
        words in browser.inner_text("body")
        for words in ("censoring", "dead-reward", "Gate audit", "Held-out", "96 episodes in 24 groups")
    )
    browser.click("#more")
    assert browser.locator(".group").count() == 24
    browser.fill("[name=step-from]", "11")
    browser.fill("[name=reward-from]", "1")
    assert browser.inner_text("#count") == "8 episodes in 4 groups"
    browser.fill("[name=reward-from]", "")
    browser.select_option("[name=outcome]", "censored")
    browser.click("summary")
    assert (browser.inner_text("#count"), browser.title()) == ("4 episodes in 4 groups", "a")
    assert browser.inner_text("pre") == ATTACK.replace("\x1b", "\\x1b")
    assert browser.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

    train(configure("out=b"))
    assert command("report", "a", "b", "a/trainer_state.json", "--out", "both.html")[0] == 0
    browser.set_viewport_size({"width": 360, "height": 700})
    browser.goto(Path("both.html").absolute().as_uri())
    browser.select_option("[name=run]", "b")
    assert (browser.locator(".legend").count(), browser.inner_text("#count")) == (
        3,
        "16 episodes in 4 groups",
    )
    assert browser.evaluate("document.documentElement.scrollWidth") == 360


def test_the_page_of_a_long_run_stays_small(configure, command):
    run = train(configure("train.steps=1"))
    (run.folder / "metrics.jsonl").write_text(
        "".join(json.dumps({"step": step, "reward": step % 7, "kl": 0.1}) + "\n" for step in range(1, 20_001))
    )
    messages = ({"role": "user", "content": "q"}, {"role": "assistant", "content": "<\u4e2d" * 20_000})
    group = Group(
        0, tuple(Episode(Problem("p", "q", {}), sample, (), messages, "completed") for sample in range(8))
    )
    for batch in range(120):
        write_episodes(run.folder / f"rollouts/batch-{batch:06}.parquet", batch, {batch + 1: [group] * 2}, [])
    assert command("report", run.folder)[0] == 0
    assert 3e6 < (Run(run.folder).folder / "report.html").stat().st_size < 1e7

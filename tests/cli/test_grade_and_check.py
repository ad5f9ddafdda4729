import json
from importlib import import_module
from pathlib import Path

import pytest

from groupwise import Run
from groupwise.model.device import Device
from tests import tiny
from tests.server import says

pytestmark = pytest.mark.usefixtures("project")


def test_grade_gives_each_verdict_its_reason(command):
    Path("g.csv").write_text("Completion,Answer\nAnswer: 4,4\nAnswer: \x1b[2J5,4\n,4\nAnswer: 4,\n")
    status, out, _ = command("grade", "g.csv", "--json")
    result = json.loads(out)
    assert (status, result["accuracy"]) == (0, 0.25)
    assert [row["reason"].partition(":")[0] for row in result["rows"]] == [
        "right",
        "wrong",
        "no answer found",
        "unreadable gold answer",
    ]
    assert [row["extracted"] for row in result["rows"]] == ["4", "\x1b[2J5", None, None]
    assert "\\x1b[2J5" in command("grade", "g.csv")[1]


@pytest.mark.parametrize(
    ("row", "arguments", "reward"),
    [
        ({"completion": "<answer>2*3</answer>", "nums": [2, 3], "target": 6}, [], 1),
        ({"completion": "a</think><answer>1</answer>", "prompt": "<think>"}, ["--reward", "format"], 1),
        (
            {"completion": "Answer: 4\nConfidence: 0.5", "answer": 4},
            ["--reward", "confidence", "rule=brier"],
            0.75,
        ),
        ({"completion": "aeiouaei"}, ["--reward", "r.py:vowels"], 1),
    ],
)
def test_grade_takes_any_reward(command, row, arguments, reward):
    Path("g.jsonl").write_text(json.dumps(row))
    graded = json.loads(command("grade", "g.jsonl", *arguments, "--json")[1])["rows"][0]
    assert (graded["correct"], graded["reward"]) == (True, reward)


def test_grade_names_what_is_missing(command):
    Path("g.jsonl").write_text('{"completion": "4"}')
    for arguments, message in (
        (["d.jsonl"], '"completion"'),
        (["g.jsonl"], "answers"),
        (["g.jsonl", "--reward", "maths"], '"math"'),
    ):
        status, out, err = command("grade", *arguments)
        assert (status, out, message in err) == (2, "", True)


def test_check_shows_the_prompt_the_verdicts_and_what_is_wrong_and_writes_nothing(command):
    with Path("d.jsonl").open("a") as file:
        file.write('{"prompt": "odd", "answer": "N/A"}\n')
    Path("e.jsonl").write_text('{"prompt": "say 1", "answer": "1"}\n')
    status, out, _ = command(
        "check",
        "c.toml",
        "rewards.r=math",
        "task.eval_data=e.jsonl",
        "task.order=file",
        "rollout.max_tokens=2",
    )
    assert status == 0
    for part in [
        "<s>u:say 0<end>a:",
        "verdict: no answer found",
        "line 21 ('N/A'",
        "overlap: 1 problems",
        "tied groups",
        "truncated",
        "s a step",
        "GB",
    ]:
        assert part in out
    assert not Path("o").exists()


def test_check_samples_what_training_would_and_keeps_its_result_with_a_run(command):
    command("train", "c.toml")
    report = json.loads(command("check", "c.toml", "--run", "o", "--json")[1])
    first = Run("o").metrics[0]
    assert (report["mean_reward"], report["truncation_fraction"]) == (
        first["reward"],
        first["completions/clipped_ratio"],
    )
    assert report["memory"]["parts"]["weights"] == 4 * tiny.model().num_parameters()
    assert json.loads(Path("o/checks/check-1.json").read_text()) == report


@pytest.mark.parametrize(
    ("overrides", "are_skipped"), [([], True), (["objective.kl=0.1"], False), (["rollout.refill=1"], False)]
)
def test_check_counts_on_ties_to_save_time_only_where_they_are_skipped(command, overrides, are_skipped):
    Path("z.py").write_text("def zero(completions):\n    return [0] * len(completions)\n")
    assert (
        "if as many tie" in command("check", "c.toml", "rewards.r=z.py:zero", *overrides)[1]
    ) == are_skipped


def test_check_refuses_what_cannot_fit(command, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda _: 1000)
    status, _, err = command("check", "c.toml", "model.lora.rank=2")
    assert (status, "train.micro_batch_tokens" in err) == (2, True)


def test_an_unreadable_gold_answer_is_reported_and_never_trained_on(command):
    with Path("d.jsonl").open("a") as file:
        file.write('{"prompt": "odd", "answer": ""}\n')
    status, _, err = command("train", "c.toml", "rewards=null", "task.holdout=0", "train.steps=11")
    assert (status, Run("o").record["problems"]["unreadable_gold"]) == (0, 1)
    assert err.index("1 of 21 training problems have an unreadable gold answer") < err.index("Loading")
    assert "odd" not in {row["problem"]["prompt"] for row in Run("o").rollouts}
    assert Run("o").metrics[0]["math/no_answer_fraction"] > 0


def test_a_template_that_opens_the_reasoning_reaches_the_graders(command):
    command("train", "c.toml", "rewards.r=math", "model.thinking=true")
    assert {row["extra"]["math/reason"] for row in Run("o").rollouts} == {
        "no answer found: the reasoning is never closed"
    }


def test_every_public_prompt_file_trains_as_it_is(command, shared, tmp_path):
    model = tiny.save(tmp_path / "m", max_position_embeddings=4096)
    files = [
        path
        for path in (shared / "data").iterdir()
        if path.name.startswith(("countdown", "gsm8k_t", "gsm8k_v", "math"))
    ]
    assert len(files) == 6
    for path in files:
        overrides = (
            f"task.data={path}",
            f"model.name={model}",
            "rewards=null",
            "eval.problems=2",
            f"out={path.name}",
        )
        assert command("train", "c.toml", *overrides)[0] == 0
        record = Run(path.name).record
        assert list(record["rewards"]) == ["countdown" if "countdown" in path.name else "math"]
        assert not record["problems"].get("unreadable_gold")


@pytest.mark.parametrize(
    "example",
    [
        path
        for path in sorted((Path(__file__).parents[2] / "examples").glob("*.toml"))
        if "study" not in path.name
    ],
    ids=lambda path: path.stem,
)
def test_every_example_runs(command, example, model_folder):
    overrides = [
        f"model.name={model_folder}",
        "out=o",
        "train.epochs=null",
        "train.steps=1",
        "rollout.max_tokens=4",
        "eval.problems=2",
    ]
    overrides += (
        ["task.data=d.jsonl", "task.eval_split=null"] if "openai/gsm8k" in example.read_text() else []
    )
    if example.stem == "code":
        rows = ({"text": f"Return {n}.", "test_list": [f"assert f() == {n}"]} for n in range(10))
        Path("code.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        overrides += ["task.data=code.jsonl", "task.eval_split=null"]
    assert command("sft" if "sft" in example.name else "train", example, *overrides)[0] == 0
    assert len(Run("o").evals) == 2


def save_shape(name, monkeypatch):
    """The folder `shape`, with a full-size model's config and no weights."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import_module("gpu_models").config_of(name).save_pretrained("shape")
    tiny.tokenizer().save_pretrained("shape")


@pytest.mark.parametrize(
    ("example", "shape"), [("8b-on-24-gb", "Qwen3-8B"), ("surrogates-9b-study", "Qwen3.5-9B")]
)
def test_an_example_for_gpus_passes_the_check_at_its_top(command, monkeypatch, example, shape):
    save_shape(shape, monkeypatch)
    path = Path(__file__).parents[2] / f"examples/{example}.toml"
    [line] = [line for line in path.read_text().splitlines() if "groupwise check" in line]
    status, said, _ = command("check", path, "model.name=shape", *line.split()[4:])
    assert (status, said.startswith("Estimated memory")) == (0, True)


def test_the_35b_example_runs_on_a_tiny_model_and_fits_eight_gpus_at_full_size(
    command, serve, served, model_folder, monkeypatch
):
    example = Path(__file__).parents[2] / "examples/agent-35b/config.toml"

    def helper(body, *_):
        is_judge = "10" in body["messages"][0]["content"] and "[done]" not in body["messages"][0]["content"]
        return says(json.dumps({"score": len(str(body)) % 10}) if is_judge else "[done]")

    small = f"model.name={model_folder}", "rollout.max_tokens=4", "rollout.max_context=400", "train.steps=2"
    servers = f"sampler.base_url={served().url}", f"outside.helper.base_url={serve(helper).url}"
    assert command("train", example, "out=o", "train.context_parallel=1", *small, *servers)[0] == 0
    assert all(row["reward"] > 0 for row in Run("o").metrics)

    save_shape("Qwen3.5-35B-A3B", monkeypatch)
    check = "check", example, "model.name=shape", "--gpu-gb=141", "--processes=8", "--json"
    report = json.loads(command(*check)[1])
    assert (report["memory"]["episode_tokens"], report["host_gb"] < 200) == (131072, True)
    status, _, said = command(*check, "train.context_parallel=1")
    assert (status, "It would fit with: train.context_parallel=" in said) == (2, True)

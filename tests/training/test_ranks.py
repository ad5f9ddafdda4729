"""Real torchrun jobs on gloo, against one process."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from groupwise import Run
from groupwise.training.micro_batches import MicroBatch, deal
from tests import forks, tiny, toy
from tests.engines import engine_serving
from tests.rank_jobs import JOBS, ON_FOUR, SHARED, kept_bytes, work

ROOT = Path(__file__).parents[2]


def torchrun(*arguments, **options):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finished(*arguments, ranks=2):
    """The status and the output of a function of `rank_jobs`."""
    ended = forks.under_torchrun(ROOT / "tests/rank_jobs.py", *arguments, ranks=ranks)
    return ended.returncode, ended.output


def tensors(run, name="model"):
    folder = run.folder / name
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def _present(row):
    return {key: value for key, value in row.items() if value is not None}


def assert_alike(ours, theirs, tolerance=2e-5):
    """Adam turns the rounding of a tiny gradient into a whole step, so weights are compared as a whole."""
    assert len(ours.metrics) == len(theirs.metrics)
    for row, wanted in zip(toy.timeless(ours.metrics), toy.timeless(theirs.metrics), strict=True):
        del row["tokens/computed"], wanted["tokens/computed"]
        assert _present(row) == pytest.approx(_present(wanted), rel=10 * tolerance, abs=tolerance / 10)
    for name in "model", f"checkpoint-{len(ours.metrics)}":
        found, wanted = tensors(ours, name), tensors(theirs, name)
        assert {key: value.shape for key, value in found.items()} == {
            key: value.shape for key, value in wanted.items()
        }
        for moment in "exp_avg", "exp_avg_sq", "weight":
            # A head that forgets at once has only rounding as the gradient of its decay.
            if keys := [key for key in wanted if key.endswith(moment) and not key.endswith("proj_a.weight")]:
                a, b = (torch.cat([values[key].flatten() for key in keys]) for values in (found, wanted))
                assert (a - b).norm() <= tolerance * b.norm()


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """All jobs in one launch, because starting the ranks takes longer than any of them."""
    folder = tmp_path_factory.mktemp("ranks")
    for family in ("llama", "qwen3", "moe", "hybrid", "hybrid-moe", "gpt-oss", "lfm2", "rows"):
        tiny.save(folder / family, family, initializer_range=0.05)
    tiny.save(folder / "odd heads", num_attention_heads=9, num_key_value_heads=3, hidden_size=36)
    tiny.save_wrapped(folder / "wrapped", "qwen3_5_moe")
    for name in "begun alone", "lora begun alone":
        work(name, folder, folder / "two", "train.steps=2")
    with engine_serving(folder / "llama", root=folder) as server:
        status, output = finished("on_two", folder, server.url)
    assert status == 0, output
    return folder


@pytest.fixture(scope="module")
def with_four(place):
    shutil.copytree(place / "two/uneven", place / "two/to resume on four")
    status, output = finished("on_four", place, ranks=4)
    assert status == 0, output
    return place


def episodes(run):
    return sorted((row["group"], row["sample"], json.dumps(row["turns"])) for row in run.rollouts)


def assert_same_step(ours, alone):
    assert episodes(ours) == episodes(alone)
    assert_alike(ours, alone, 1e-5)
    assert ours.metrics[0]["grad_norm"] > 0
    assert ours.metrics[0]["same_weight_logprob_abs_diff"] == 0


@pytest.mark.parametrize("name", SHARED)
def test_two_ranks_that_share_each_micro_batch_have_one_processs_episodes_and_gradient(place, tmp_path, name):
    assert_same_step(Run(place / "two" / name), work(name, place, tmp_path))


@pytest.mark.parametrize("job", [*(f"four/{name}" for name in ON_FOUR), "four in one team/shared hybrid"])
def test_so_do_four_ranks_in_two_teams_or_in_one(with_four, tmp_path, job):
    assert_same_step(Run(with_four / job), work(Path(job).name, with_four, tmp_path))


def test_what_two_ranks_saved_resumes_on_four(with_four, tmp_path):
    assert_alike(
        Run(with_four / "two/to resume on four"), work("uneven", with_four, tmp_path, "train.steps=5")
    )


def test_a_rank_of_a_team_of_two_keeps_little_over_half_the_activations(place, tmp_path):
    alone = [kept_bytes(name, place, tmp_path) for name in ON_FOUR]
    for rank in 0, 1:
        shares = [
            own / whole
            for own, whole in zip(json.loads((place / f"kept-{rank}").read_text()), alone, strict=True)
        ]
        assert all(0.4 < share < 0.6 for share in shares), shares


@pytest.mark.parametrize("name", [name for name in JOBS if "bf16" not in name])
def test_two_ranks_take_the_steps_of_one_process(place, tmp_path, name):
    ours, alone = Run(place / "two" / name), work(name, place, tmp_path)
    assert (ours.status, ours.record["world_size"]) == ("completed", 2)
    assert_alike(ours, alone)
    assert any(row["grad_norm"] for row in ours.metrics)
    assert name != "sft" or ours.evals[-1]["loss"] == pytest.approx(alone.evals[-1]["loss"])
    if ours.record["exact"] and name != "sft":
        assert {row["same_weight_logprob_abs_diff"] for row in ours.metrics} <= {0, None}


@pytest.mark.parametrize("name", ["bf16", "bf16 lora"])
def test_ranks_in_bf16_keep_fp32_weights_and_stay_near_one_process(place, tmp_path, name):
    ours, alone = Run(place / "two" / name), work(name, place, tmp_path)
    assert ours.metrics[0]["grad_norm"] == pytest.approx(alone.metrics[0]["grad_norm"], rel=0.03)
    assert {value.dtype for value in tensors(ours).values()} == {torch.float32}
    # An element that never had a gradient shows whether the masters began with all the digits of the files.
    assert name != "bf16" or all(
        (value - tensors(alone)[key]).abs().median() < 1e-4
        for key, value in tensors(ours).items()
        if "norm" in key
    )


def test_a_censored_step_leaves_every_shard_as_it_was(place):
    run = Run(place / "two/all censored")
    before, after = tensors(run, "checkpoint-1"), tensors(run, "checkpoint-2")
    assert any(key.endswith("exp_avg") and value.any() for key, value in before.items())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert run.metrics[1]["grad_norm"] is None


@pytest.mark.parametrize("transport", ["disk", "broadcast"])
def test_sampling_on_a_server_changes_nothing(place, transport):
    ours, local = Run(place / transport / "uneven"), Run(place / "two/uneven")
    assert toy.evidence(ours)["weights"] == toy.evidence(local)["weights"]


def test_what_two_ranks_saved_resumes_as_one_process_and_is_a_plain_model(place, tmp_path):
    resumed = work("uneven", place, place / "two", "train.steps=5", f"out={place / 'two/to resume'}")
    assert resumed.record["resumes"][0]["changes"]["world_size"] == {"from": 2, "to": 1}
    assert_alike(resumed, work("uneven", place, tmp_path, "train.steps=5"))
    report = AutoModelForCausalLM.from_pretrained(place / "two/uneven/model", output_loading_info=True)[1]
    assert not any(report.values())


def test_an_interrupt_inside_an_order_saves_the_last_boundary(place):
    run = Run(place / "interrupted/moe")
    assert (run.status, len(run.metrics), (run.folder / "checkpoint-2").is_dir()) == ("interrupted", 2, True)


def test_a_rank_that_runs_out_of_memory_in_sampling_saves_it_too(place):
    run = Run(place / "full/moe")
    assert (len(run.metrics), (run.folder / "checkpoint-1").is_dir()) == (1, True)


def test_a_mistake_on_rank_0_reaches_every_rank(place):
    assert {path.read_text() for path in place.glob("refused-*")} == {"UsageError", "RunError"}


@pytest.mark.parametrize(("victim", "how"), [(1, "SIGKILL"), (0, "SIGSTOP")])
def test_a_dead_or_hung_rank_ends_the_job_which_then_resumes(command, project, victim, how):
    settings = "train.save_every=1", "eval.problems=0", "train.rank_timeout_seconds=8"
    job = torchrun("-m", "groupwise", "train", "c.toml", "train.steps=100000", *settings)
    try:
        toy.wait_for(lambda: Path("o/checkpoint-2").is_dir() or job.poll() is not None)
        ranks = {int(child.environ()["RANK"]): child for child in psutil.Process(job.pid).children()}
        ranks[victim].send_signal(getattr(signal, how))
        assert not psutil.wait_procs([ranks[1 - victim]], timeout=100)[1]
        with suppress(psutil.NoSuchProcess):
            ranks[victim].kill()  # as torchrun would after half a minute
        output = job.communicate(timeout=100)[0]
    finally:
        job.terminate()
    assert job.returncode == 1
    assert how == "SIGKILL" or f"Rank {victim} was silent for train.rank_timeout_seconds" in output
    assert not any(rank.is_running() for rank in ranks.values())
    steps = len(Run("o").metrics) + 1
    assert command("train", "c.toml", f"train.steps={steps}", *settings, "--resume")[0] == 0
    assert [row["step"] for row in Run("o").metrics] == list(range(1, steps + 1))
    assert Run("o").record["resumes"][0]["step"] >= 2


def test_a_rank_that_hangs_while_loading_is_named(place):
    status, output = finished("hanging", place, 1)
    assert (status, "Rank 1 was silent for train.rank_timeout_seconds" in output) == (1, True), output
    assert work("uneven", place, Path.cwd()).status == "completed"


@pytest.mark.parametrize("seed", range(20))
def test_hands_are_equally_long_and_differ_by_at_most_one_micro_batch(seed):
    random = Random(seed)
    batches = [MicroBatch(True, tokens=random.randint(1, 2048)) for _ in range(random.randint(1, 30))]
    hands = deal(batches, random.randint(2, 8))
    loads = [sum(batch.tokens for batch in hand if batch) for hand in hands]
    assert len({len(hand) for hand in hands}) == 1
    assert sorted(id(batch) for hand in hands for batch in hand if batch) == sorted(map(id, batches))
    assert max(loads) - min(loads) <= max(batch.tokens for batch in batches)

import asyncio
import json
import signal
import threading
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import groupwise
from tests import reference, tiny
from tests.toy import ROWS, timeless, train, vowels


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_tiny_model_learns_and_the_saved_model_is_the_trained_one(configure, tmp_path, family):
    folder = tiny.save(tmp_path / "m", family, initializer_range=0.05)
    overrides = "train.steps=30", "train.learning_rate=1e-2", "rollout.group_size=8", "eval.every=20"
    run = train(configure(f"model.name={folder}", *overrides, "eval.temperature=1", "eval.samples=8"))
    assert [evaluation["step"] for evaluation in run.evals] == [0, 20, 30]
    assert run.evals[0]["accuracy"] < 0.25
    assert run.evals[-1]["accuracy"] > 0.8
    assert not {row["problem_id"] for row in run.rollouts} & {
        row["problem_id"] for row in run.evals[0]["examples"]
    }

    model = transformers.AutoModelForCausalLM.from_pretrained(run.model_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model_path)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "say 3"}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert vowels([tokenizer.decode(reply)])[0] > 0.8


def test_two_runs_of_one_config_are_identical_and_another_seed_is_not(configure):
    first, second, other = (train(configure("train.steps=3", f"seed={seed}")) for seed in (1, 1, 2))
    weights = [(run.model_path / "model.safetensors").read_bytes() for run in (first, second, other)]
    assert weights[0] == weights[1] != weights[2]
    assert (timeless(first.metrics), first.rollouts) == (timeless(second.metrics), second.rollouts)
    assert [row["same_weight_logprob_abs_diff"] for row in first.metrics] == [0, 0, 0]
    assert [run.folder.name for run in (first, second)] == ["001", "002"]


def test_odd_sizes_just_run_and_the_folder_agrees_with_itself(configure):
    shape = "rollout.prompts=3", "rollout.group_size=7", "train.updates_per_batch=2", "train.steps=5"
    seen = []
    run = train(
        configure(*shape, "train.micro_batch_tokens=23", "task.holdout=0"), data=ROWS[:5], on_step=seen.append
    )
    rows = run.rollouts
    assert seen == run.metrics
    assert [sum(row["step"] == step for row in rows) for step in range(1, 6)] == [7, 14, 7, 14, 7]
    assert all(row["policy_version"] == row["batch"] == (row["step"] - 1) // 2 for row in rows)
    assert [row["same_weight_logprob_abs_diff"] for row in run.metrics] == [0, None, 0, None, 0]
    assert run.metrics[-1]["epoch"] == 7 / 5
    for metrics in run.metrics:
        rewards = [row["rewards"]["vowels"] for row in rows if row["step"] == metrics["step"]]
        assert (
            metrics["reward"] == metrics["rewards/vowels/mean"] == pytest.approx(sum(rewards) / len(rewards))
        )
    state = transformers.TrainerState.load_from_json(run.folder / "trainer_state.json")
    assert (state.global_step, state.log_history[4]["rewards/vowels"]) == (5, run.metrics[4]["reward"])
    assert (run.status, run.evals, run.record["exact"]) == ("completed", [], True)
    assert "step 5/5" in (run.folder / "logs/launch-1.log").read_text()


def test_dropout_and_the_checkpoints_sampling_settings_have_no_effect(configure, tmp_path):
    folder = tiny.save(tmp_path / "m", attention_dropout=0.2)
    Path(folder, "generation_config.json").write_text(
        json.dumps({"temperature": 0.05, "top_k": 1, "do_sample": True})
    )
    run = train(configure(f"model.name={folder}", "train.steps=1", "rollout.temperature=0.9"))
    assert (run.metrics[0]["same_weight_logprob_abs_diff"], run.metrics[0]["audit/ppo/weight"]) == (0, 1)
    turns = [row["turns"][0] for row in run.rollouts]
    expected = reference.logprobs(
        tiny.model(), [(turn["prompt_ids"], turn["completion_ids"]) for turn in turns], 0.9
    )
    torch.testing.assert_close(
        torch.tensor([value for turn in turns for value in turn["logprobs"]]), torch.cat(expected)
    )


def test_sampled_pieces_are_trained_on_even_where_the_text_tokenises_otherwise(configure):
    a, b = tiny.PIECES.index("a"), tiny.PIECES.index("b")

    def has_pair(ids):
        return (a, b) in pairwise(ids)

    config = configure("train.steps=1", "rollout.group_size=128", "rollout.max_tokens=64", "task.holdout=0")
    run = train(config, [lambda completion_ids: [float(has_pair(ids)) for ids in completion_ids]])
    assert any(has_pair(row["turns"][0]["completion_ids"]) for row in run.rollouts)
    assert run.metrics[0]["same_weight_logprob_abs_diff"] == 0


def test_small_steps_add_up_on_a_bf16_checkpoint(configure, tmp_path):
    from groupwise.model.loading import ModelSource
    from groupwise.training.optimiser import Optimiser

    config = configure(f"model.name={tiny.save(tmp_path / 'm', dtype=torch.bfloat16)}")
    model = ModelSource.open(config.model).load(tiny.CPU)
    weight, optimiser = model.lm_head.weight, Optimiser(model, config.train)
    weight.data.fill_(0.02)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimiser.step(1e-6)
    assert weight[0, 0].item() == pytest.approx(0.02 - 1e-4, abs=1e-6)
    assert {value.dtype for value in load_file(train(config).model_path / "model.safetensors").values()} == {
        torch.float32
    }


def test_a_first_batch_that_cannot_teach_says_which_setting_to_change(configure, capsys):
    run = train(
        configure("rollout.max_tokens=1", "rollout.temperature=0.001"), [lambda prompts: [0] * len(prompts)]
    )
    text = capsys.readouterr().err
    assert text.count("Raise rollout.max_tokens") == text.count("rollout.group_size") == 1
    assert (run.metrics[0]["grad_norm"], run.metrics[0]["same_weight_logprob_abs_diff"]) == (0, None)


def test_time_in_the_queue_is_not_on_the_clock(configure):
    def slow(completions):
        time.sleep(0.05)
        return [1.0] * len(completions)

    run = train(
        configure("rollout.prompts=50", "rollout.group_size=2", "train.steps=1", "rollout.timeout=1"), [slow]
    )
    assert [row["reward"] for row in run.rollouts] == [1] * 100


def test_evaluation_retries_then_reports_what_stayed_censored(configure):
    calls = []

    def flaky(completions, answer):
        calls.append(answer[0])
        if answer[0] == "a" or (answer[0] == "b" and calls.count("b") == 1):
            raise OSError("down")
        return [1.0] * len(completions)

    held_out = [{"prompt": name, "answer": name} for name in "abcd"]
    first = train(configure("train.steps=1"), [flaky], eval_data=held_out).evals[0]
    assert (first["censored"], first["accuracy"], first["accuracy_if_censored_wrong"]) == (1, 1, 0.75)


def test_too_much_censoring_stops_the_run_with_the_cause(configure):
    def down():
        raise ConnectionError("judge is down")

    with pytest.raises(groupwise.RunError, match=r"max_censored.*judge is down"):
        train(configure("out=o"), [down])
    assert groupwise.Run("o").status == "failed"
    assert {row["reason"] for row in groupwise.Run("o").rollouts} == {"infrastructure"}


def test_a_grader_that_sets_an_alarm_is_moved_to_the_main_thread(configure):
    def alarmed(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [float(threading.current_thread() is threading.main_thread())] * len(completions)

    assert train(configure(), [alarmed]).metrics[-1]["reward"] == 1


def test_in_a_running_event_loop_an_interrupt_leaves_a_usable_run(configure):
    async def reward(completions):
        return vowels(completions)

    def interrupt(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    async def notebook():
        return train(configure("train.steps=9"), [reward], on_step=interrupt)

    run = asyncio.run(notebook())
    assert (run.status, len(run.metrics)) == ("interrupted", 2)
    assert transformers.AutoModelForCausalLM.from_pretrained(run.model_path)


def test_an_over_long_prompt_is_skipped_and_counted_and_most_are_refused(configure):
    long = [{"prompt": "x" * 600 + str(number)} for number in range(3)]
    run = train(configure("task.holdout=0", "task.order=file"), data=long[:1] + ROWS)
    assert run.record["problems"] == {"train": 20, "held_out": 0, "too_long": 1}
    with pytest.raises(groupwise.UsageError, match="3 of 4 training prompts"):
        train(configure("task.holdout=0"), data=long + ROWS[:1])


def test_text_that_utf8_or_a_terminal_cannot_take_is_stored_and_shown_safely(configure, capsys):
    run = train(configure("task.holdout=0"), data=[{"prompt": "a\ud800\x00\x1b[2J[red]b"}])
    assert run.rollouts[0]["messages"][0]["content"] == "a\\ud800\x00\x1b[2J[red]b"
    assert "a\\ud800\\x00\\x1b[2J[red]b" in capsys.readouterr().err

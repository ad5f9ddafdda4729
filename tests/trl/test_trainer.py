"""The front door, against TRL's own trainer and as scripts use it."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    HfArgumentParser,
    TrainerCallback,
)

from groupwise import Run, UsageError
from groupwise.export.shipping import export
from groupwise.runs.episode_table import read_episodes
from groupwise.trl import GRPOConfig, GRPOTrainer
from tests import forks, reference, tiny, toy

DATA = Dataset.from_list(toy.ROWS)
SMALL = {
    "num_generations": 4,
    "max_completion_length": 8,
    "max_steps": 2,
    "learning_rate": 1e-3,
    "use_cpu": True,
}


def checksum(completion_ids, **_):
    return [sum(ids) % 7 / 1000 for ids in completion_ids]  # so small that the advantage's epsilon shows


def trainer_of(model, rewards=toy.vowels, options=None, kind=GRPOTrainer, **settings):
    arguments = GRPOConfig(**{"output_dir": "o", **SMALL} | settings)
    return kind(model, rewards, arguments, **{"train_dataset": DATA} | (options or {}))


def flat(model):
    return torch.cat([value.detach().flatten() for value in model.parameters()]).double()


class Replaying(trl.GRPOTrainer):
    """TRL's trainer, on the prompts and replies of our run."""

    def _generate_and_score_completions(self, inputs):
        self.rows = read_episodes(next(self.files))
        return super()._generate_and_score_completions([row["problem"] for row in self.rows])

    def _generate_single_turn(self, *arguments, **options):
        sampled = super()._generate_single_turn(*arguments, **options)
        return [row["turns"][0]["completion_ids"] for row in self.rows], *sampled[1:]


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "mask_truncated_completions": True, "max_completion_length": 30, "beta": 0.3},
        {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 1.4, "entropy_coef": 0.2, "temperature": 0.8},
        {"loss_type": "dr_grpo", "scale_rewards": "batch", "entropy_coef": 0.2, "max_completion_length": 30},
        {"loss_type": "bnpo", "beta": 0.3, "use_bias_correction_kl": False, "weight_decay": 0.1},
        {
            "loss_type": "cispo",
            "multi_objective_aggregation": "normalize_then_sum",
            "reward_weights": [1, 0.5],
        },
        {"loss_type": "sapo", "scale_rewards": "none", "warmup_steps": 1, "lr_scheduler_type": "cosine"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02},
    ],
    ids=lambda settings: settings["loss_type"],
)
def test_four_steps_on_the_same_episodes_give_trls_gradients_and_weights(tmp_path, settings):
    """Each batch is trained on twice, so that the second step is off-policy and the clips fire."""
    tiny.model(initializer_range=0.05).save_pretrained("start")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None  # whose stop token TRL would not stop at
    tokenizer.save_pretrained("start")
    settings = SMALL | {"max_steps": 4, "num_iterations": 2, "bf16": False, "logging_steps": 1} | settings
    rewards = [checksum, toy.vowels] if "reward_weights" in settings else [checksum]
    ours = trainer_of("start", rewards, save_strategy="no", **settings)
    ours.train()
    arguments = trl.GRPOConfig("t", gradient_checkpointing=False, save_strategy="no", **settings)
    theirs = Replaying(
        AutoModelForCausalLM.from_pretrained("start"), rewards, arguments, DATA, processing_class=tokenizer
    )
    theirs.files, start = iter(ours.run.rollout_files), flat(theirs.model)
    theirs.train()
    for key in "grad_norm", "learning_rate":
        found, wanted = ([row[key] for row in item.state.log_history[:4]] for item in (ours, theirs))
        assert found == pytest.approx(wanted, rel=2e-3), key
    assert reference.relative_error(flat(ours.model) - start, flat(theirs.model) - start) < 0.02


def test_every_argument_of_trl_is_here_with_its_default():
    ours, theirs = (
        {item.name: item.default for item in dataclasses.fields(kind)}
        for kind in (GRPOConfig, trl.GRPOConfig)
    )
    assert {name: ours.get(name, "missing") for name in theirs} == theirs


def test_a_command_line_is_parsed_and_speed_arguments_are_listed_once(model_folder, capsys):
    line = (
        "--output_dir o --use_vllm --gradient_checkpointing --tf32 true --bf16 --max_steps 2 "
        "--num_generations 4"
    )
    line += (
        " --max_completion_length 8 --warmup_ratio 0.5 --max_prompt_length 64 --reward_weights 2 --optim "
        "paged_adamw_8bit"
    )
    [arguments] = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(line.split())
    arguments.temperature = 0.9
    GRPOTrainer(model_folder, toy.vowels, arguments, DATA).train()
    [listed] = [line for line in capsys.readouterr().err.splitlines() if "use_vllm" in line]
    assert set(listed.removeprefix("Not needed here: ").rstrip(".").split(", ")) >= {"use_vllm", "tf32"}
    record = Run("o").record
    assert (record["rewards"], record["config"]["rollout"]["temperature"]) == ({"vowels": 2}, 0.9)
    assert (record["config"]["train"]["optimizer"], Run("o").metrics[0]["learning_rate"]) == ("adamw-8bit", 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.9},
        {"loss_type": "vespo"},
        {"sync_ref_model": True},
        {"neftune_noise_alpha": 5},
        {"optim": "sgd"},
        {"adam_epsilon": 1e-6},
        {"lr_scheduler_type": "polynomial"},
        {"num_generations": 3},
        {"max_prompt_length": 3},
        {"chat_template_kwargs": {"other": 1}},
        {"delta": 2.0, "loss_type": "sapo"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_changes_the_result_and_cannot_be_honoured_is_refused_by_name(model_folder, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        trainer_of(model_folder, **settings).train()
    assert not Path("o/run.json").exists()


def test_an_override_that_is_never_called_is_an_error_and_one_that_is_called_works(model_folder):
    class Own(GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"mine": self.helper()})

        def helper(self):
            return 1

    class Idle(Own):
        def compute_loss(self, *_):
            raise AssertionError

    with pytest.raises(UsageError, match="Idle overrides compute_loss"):
        trainer_of(model_folder, kind=Idle)
    trainer = trainer_of(model_folder, kind=Own, logging_steps=2)
    trainer.train()
    assert [(row["step"], row["mine"]) for row in trainer.state.log_history] == [(2, 1), (2, 1)]
    assert trainer.state.log_history[0]["reward"] == pytest.approx(
        sum(row["reward"] for row in trainer.run.metrics) / 2
    )
    trainer._calculate_rewards = print
    with pytest.raises(UsageError, match="_calculate_rewards"):
        trainer.train()


LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "use_rslora": True, "task_type": "CAUSAL_LM"}


@pytest.mark.parametrize("form", ["loaded", "peft model", "name and peft_config", "loaded and pissa"])
def test_each_form_of_model_is_trained_as_the_script_holds_it(model_folder, command, form):
    given = model_folder if form.startswith("name") else AutoModelForCausalLM.from_pretrained(model_folder)
    if not isinstance(given, str):
        given.model.norm.weight.data *= 2  # which the files know nothing of
    start = AutoModelForCausalLM.from_pretrained(model_folder)
    start.model.norm.weight.data *= 1 if isinstance(given, str) else 2
    lora = peft.LoraConfig(**LORA, init_lora_weights="pissa" if "pissa" in form else True)
    given = peft.get_peft_model(given, lora) if form == "peft model" else given
    Path("o").mkdir()
    Path("o/notes.txt").write_text("mine")
    trainer = trainer_of(given, options={"peft_config": lora} if " and " in form else {}, learning_rate=1e-2)
    trainer.train()
    turns = trainer.run.rollouts[0]["turns"]
    pairs = toy.turn_pairs(turns)
    assert reference.logprobs(start, pairs)[0].tolist() == pytest.approx(turns[0]["logprobs"], abs=1e-4)
    assert isinstance(given, str) or " and " in form or trainer.model is given
    assert command("export", "o", "shipped")[0] == command("replay", "o", "--checkpoint", 0)[0] == 0
    trained = reference.logprobs(AutoModelForCausalLM.from_pretrained("shipped"), pairs)[0]
    assert (trained - torch.tensor(turns[0]["logprobs"])).abs().max() > 1e-3
    torch.testing.assert_close(reference.logprobs(trainer.model, pairs)[0], trained, atol=1e-4, rtol=0)
    assert trainer.model.generate(torch.tensor([pairs[0][0]]), max_new_tokens=2).shape[1] > len(pairs[0][0])
    trainer.save_model("o")
    assert Path("o/notes.txt").read_text() == "mine"
    assert Path("o", "model.safetensors" if form == "loaded" else "adapter_model.safetensors").exists()
    assert "eval_reward" in trainer.evaluate(DATA.select(range(2)))
    with pytest.raises(UsageError, match="never overwrites"):
        trainer.train()


@pytest.mark.parametrize("lora", [None, peft.LoraConfig(**LORA)])
def test_a_multimodal_model_keeps_its_published_class(command, lora):
    tiny.save_wrapped(Path("start").absolute(), "qwen3_5")
    trainer = trainer_of("start", options={"peft_config": lora}, learning_rate=1e-2)
    trainer.train()
    trainer.save_model("saved")
    assert command("export", "o", "shipped", "--dtype", "float32")[0] == 0
    load, ids = (
        partial(transformers.AutoModelForImageTextToText.from_pretrained, dtype=torch.float32),
        torch.tensor([[5, 6, 7]]),
    )
    saved = peft.PeftModel.from_pretrained(load("start"), "saved") if lora else load("saved")
    torch.testing.assert_close(saved(ids).logits, load("shipped")(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(saved(ids).logits, load("start")(ids).logits, atol=1e-3)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_qlora_trains_the_base_that_the_script_has(is_loaded):
    model_folder = tiny.save(Path("start").absolute(), hidden_size=64, intermediate_size=64, head_dim=16)
    nf4 = {
        "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    }
    model = AutoModelForCausalLM.from_pretrained(model_folder, **nf4) if is_loaded else model_folder
    trainer = trainer_of(model, options={"peft_config": peft.LoraConfig(**LORA)} | ({} if is_loaded else nf4))
    pairs = [([1, 5, 6], [7, 8])]
    trainer.train()
    assert trainer.run.record["config"]["model"]["quantize"] == "nf4"
    export(trainer.run.folder, Path("shipped"), "float32")
    expected = reference.logprobs(AutoModelForCausalLM.from_pretrained("shipped"), pairs)[0]
    torch.testing.assert_close(reference.logprobs(trainer.model, pairs)[0], expected, atol=0.05, rtol=0)


def test_a_model_that_is_as_its_files_have_it_is_not_saved_again_and_a_merge_stays_merged(model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    trainer_of(model).train()
    assert (Run("o").record["config"]["model"]["name"], Path("o/starting-model").exists()) == (
        model_folder,
        False,
    )
    trainer = trainer_of(model, options={"peft_config": peft.LoraConfig(**LORA)}, output_dir="second")
    trainer.train()
    assert Path("second/starting-model/model").exists()
    trainer.model = merged = trainer.model.merge_and_unload()
    trainer.save_model("merged")
    assert torch.equal(flat(AutoModelForCausalLM.from_pretrained("merged")), flat(merged))


def test_a_subclass_of_the_config_has_its_own_defaults_and_fields(model_folder):
    @dataclasses.dataclass
    class Own(GRPOConfig):
        beta: float = 0.04
        system_prompt: str = ""

    rows = Dataset.from_list(
        [{"prompt": "a", "nums": [1, 2], "target": 3.5}, {"prompt": "b", "nums": [1], "target": 1}]
    )
    GRPOTrainer(model_folder, toy.vowels, Own("o", system_prompt="mine", **SMALL), rows).train()
    config = Run("o").record["config"]
    assert (config["objective"]["kl"], config["task"]["system_prompt"]) == (0.04, None)


def test_frozen_layers_are_refused(model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    model.model.norm.requires_grad_(False)
    with pytest.raises(UsageError, match=r"model\.norm\.weight is frozen"):
        trainer_of(model)


def test_reward_models_chats_and_tools(model_folder, command):
    def add(a: int) -> int:
        """Add one.

        Args:
            a: A number.
        """
        return a + 1

    judge = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    judge.save_pretrained("judge")
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained("judge")
    chats = Dataset.from_list([{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in toy.ROWS])
    trainer_of(model_folder, ["judge", judge, checksum], {"train_dataset": chats}).train()
    row = Run("o").rollouts[0]
    ids = tokenizer.encode(
        tokenizer.apply_chat_template(row["messages"], tokenize=False), add_special_tokens=False
    )
    assert list(row["rewards"].values())[:2] == pytest.approx(
        [judge(torch.tensor([ids])).logits.item()] * 2, abs=1e-5
    )
    assert command("replay", "o")[0] == 0
    options = {"train_dataset": chats, "tools": [add]}
    trainer_of(model_folder, checksum, options, output_dir="t", max_tool_calling_iterations=2).train()
    assert ("tools/calls" in Run("t").metrics[0], Run("t").record["config"]["rollout"]["max_turns"]) == (
        True,
        3,
    )


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda args, state, control, **_: self.events.append((name, state.global_step))


def test_callbacks_get_the_events_that_trl_gives_them(model_folder):
    settings = SMALL | {"max_steps": -1, "num_train_epochs": 2, "logging_steps": 3, "bf16": False}
    settings |= {"save_strategy": "epoch", "eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}
    recorders, data = (
        [Recorder(), Recorder()],
        {"train_dataset": DATA.select(range(5)), "eval_dataset": DATA.select(range(2))},
    )
    ours = trainer_of(model_folder, options=data | {"callbacks": recorders[:1]}, **settings)
    ours.train()
    theirs = trl.GRPOTrainer(
        model_folder, toy.vowels, trl.GRPOConfig("t", **settings), **data, callbacks=recorders[1:]
    )
    theirs.train()
    assert recorders[0].events == [event for event in recorders[1].events if event[0] != "on_prediction_step"]
    steps = [
        [(row["step"], "eval_reward" in row) for row in item.state.log_history] for item in (ours, theirs)
    ]
    assert steps[0] == steps[1]
    assert sorted(path.name for path in Path("o").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]


def test_a_callback_sees_the_weights_and_stops_the_run_which_then_resumes_to_the_bit(model_folder):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            self.seen = model.lm_head.weight.clone()
            control.should_training_stop = state.global_step == 2

    settings = {"max_steps": 4, "logging_steps": 1, "num_iterations": 2}
    whole = trainer_of(model_folder, output_dir="whole", **settings)
    whole.train()
    assert [row["tokens/sampled"] > 0 for row in whole.run.metrics] == [True, False] * 2
    stop = Stop()
    assert trainer_of(model_folder, options={"callbacks": [stop]}, **settings).train().global_step == 2
    assert torch.equal(stop.seen, load_file("o/checkpoint-2/model.safetensors")["lm_head.weight"])
    resumed = trainer_of(model_folder, **settings)
    resumed.train(resume_from_checkpoint="o/checkpoint-2")
    assert toy.evidence(resumed.run) == toy.evidence(whole.run)
    assert toy.timeless(resumed.state.log_history) == toy.timeless(whole.state.log_history)


def test_early_stopping_works(model_folder):
    options = {"eval_dataset": DATA.select(range(2)), "callbacks": [transformers.EarlyStoppingCallback(1)]}
    settings = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "metric_for_best_model": "reward",
        "learning_rate": 0,
    }
    assert trainer_of(model_folder, options=options, max_steps=9, **settings).train().global_step == 2


def test_ctrl_c_saves_the_run_and_then_ends_the_script(model_folder):
    class Interrupt(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1 and not Run("o").record.get("resumes"):
                os.kill(os.getpid(), signal.SIGINT)

    trainer = trainer_of(
        AutoModelForCausalLM.from_pretrained(model_folder), options={"callbacks": [Interrupt]}
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert (trainer.train(resume_from_checkpoint=True).global_step, trainer.run.status) == (2, "completed")


def test_only_the_model_is_pushed_and_the_token_is_never_written(model_folder, monkeypatch):
    uploads = {}

    class Hub:
        def __init__(self, token):
            assert token == "hf_secret"

        def create_repo(self, name, **_):
            return SimpleNamespace(repo_id=f"me/{name}")

        def upload_folder(self, repo_id, folder_path, **_):
            uploads[repo_id] = {path.name for path in Path(folder_path).iterdir()}

    monkeypatch.setattr("groupwise.trl.trainer.HfApi", Hub)
    trainer_of(model_folder, push_to_hub=True, hub_token="hf_secret").train()
    assert {"model.safetensors", "tokenizer.json", "README.md"} <= uploads["me/o"]
    assert "run.json" not in uploads["me/o"]
    assert not [path for path in Path("o").rglob("*.*") if b"hf_secret" in path.read_bytes()]


SCRIPT = """
import json, os, sys
from datasets import Dataset
from transformers import AutoModelForCausalLM
from groupwise.trl import GRPOConfig, GRPOTrainer

def reward(completions, **_):
    return [len(set(text)) for text in completions]

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
data = Dataset.from_dict({"prompt": list("abcdefgh")})
arguments = GRPOConfig("o", num_generations=4, max_completion_length=8, max_steps=2, learning_rate=1e-3)
trainer = GRPOTrainer(model, reward, arguments, data)
trainer.train()
found = [model.lm_head.weight.sum().item(), trainer.evaluate(data)["eval_reward"], trainer.state.global_step]
trainer.save_model("saved")
assert "trl" not in sys.modules
open(f"rank-{os.environ.get('RANK', 0)}.json", "w").write(json.dumps(found))
"""


def test_a_script_runs_under_torchrun_and_accelerate_without_importing_trl(model_folder):
    Path("script.py").write_text(SCRIPT)
    ended = forks.under_torchrun("script.py", model_folder, ranks=2)
    assert ended.returncode == 0, ended.output
    found = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1)]
    assert found[0] == found[1]
    assert found[0][0] == load_file("saved/model.safetensors")["lm_head.weight"].sum().item()
    assert (Run("o").record["world_size"], Run("o").record["config"]["rollout"]["prompts"]) == (2, 4)
    Path("o").rename("first")
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes=1",
        "script.py",
        model_folder,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, Run("o").status) == (0, "completed"), done.stderr

"""`pytest -m gpu`. With GROUPWISE_TEST_VLLM set to the address of a server, that is tested too."""

import json
import os
from pathlib import Path
from statistics import fmean

import pytest
import torch

from groupwise import Run
from groupwise.model.device import Device
from groupwise.model.operators import PLAIN
from groupwise.model.startup import start_backend
from tests import reference, tiny, toy
from tests.reference import off_policy_episodes, relative_error, take_gradient
from tests.training.test_ranks import torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")]

DEVICE = "cuda"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# FlexAttention takes no head narrower than 16.
WIDE = {"head_dim": 32}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), initializer_range=0.05, **WIDE)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.3)])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "hybrid"])
def test_the_gradient_is_the_plain_references(configure, family, dtype, tolerance):
    stock, device = tiny.model(family, **WIDE), Device.choose(DEVICE, dtype)
    episodes = off_policy_episodes(stock, spread=0)
    backend = start_backend(tiny.model(family, **WIDE).to(device.place), device, range(4, 28)).backend
    tiny.learner(configure("train.micro_batch_tokens=30"), backend).accumulate(episodes, 0)
    assert relative_error(take_gradient(backend.model.cpu()), reference.gradient(stock, episodes)) < tolerance
    assert family == "hybrid" or backend.head.operators.attention is not PLAIN.attention


@pytest.mark.parametrize("lora", ["false", "true"])
def test_it_learns_in_bf16_and_resumes(configure, lora):
    settings = (
        f"model.device={DEVICE}",
        f"model.lora={lora}",
        "out=o",
        "train.learning_rate=0.01",
        "rollout.prompts=4",
        "objective.kl=0.01",
    )
    toy.train(configure(*settings, "train.steps=10"))
    run = toy.train(configure(*settings, "train.steps=20"), resume=True)
    rewards = [row["reward"] for row in run.metrics]
    assert run.metrics[-1]["kl"] > 1e-3
    assert lora == "true" or fmean(rewards[-3:]) > 1.5 * fmean(rewards[:3])
    assert max(row["same_weight_logprob_abs_diff"] or 0 for row in run.metrics) < 0.05


def test_the_estimate_covers_the_peak_of_a_real_model(command, project):
    settings = f"model.name={SMALL}", f"model.device={DEVICE}", "rollout.max_tokens=256", "eval.problems=0"
    parts = json.loads(command("check", "c.toml", *settings, "--processes=1", "--json")[1])["memory"]["parts"]
    torch.cuda.reset_peak_memory_stats()
    assert command("train", "c.toml", *settings)[0] == 0
    assert torch.cuda.max_memory_allocated() < sum(parts.values()) - parts["program"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_two_gpus_take_the_step_of_one(command, project):
    settings = (
        f"model.device={DEVICE}",
        "model.dtype=float32",
        "objective.kl=0.1",
        "train.micro_batch_tokens=25",
    )
    job = torchrun("-m", "groupwise", "train", "c.toml", *settings, "out=two")
    output = job.communicate(timeout=380)[0]
    assert job.returncode == 0, output
    assert command("train", "c.toml", *settings)[0] == 0
    assert Run("two").metrics[0]["grad_norm"] == pytest.approx(Run("o").metrics[0]["grad_norm"], rel=1e-3)


@pytest.mark.skipif("GROUPWISE_TEST_VLLM" not in os.environ, reason=f"it needs a vLLM server of {SMALL}")
def test_a_real_vllm_follows_the_learner(command):
    settings = (
        f"sampler.base_url={os.environ['GROUPWISE_TEST_VLLM']}",
        "rollout.temperature=0.8",
        "train.steps=4",
    )
    assert command("train", Path(__file__).parents[1] / "examples/addition.toml", *settings, "out=o")[0] == 0
    assert max(row["same_weight_logprob_abs_diff"] or 0 for row in Run("o").metrics) < 0.1

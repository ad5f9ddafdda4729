"""What the GPU benchmark times on a real card: its limits, decoding, whole steps, and the peers."""

import gc
import tempfile
from dataclasses import replace
from statistics import fmean
from time import perf_counter
from unittest.mock import DEFAULT, patch

import gpu_models
import torch
import transformers
from one_trainer import run_groupwise, run_trl
from workloads import WORKLOADS

from groupwise.model.device import Device
from groupwise.model.startup import start_backend
from groupwise.training.loop import Trainer
from tests import tiny

NEW_TOKENS = 256
WORKLOAD = replace(WORKLOADS["long-response"], prompts=8, max_tokens=NEW_TOKENS)


def seconds_of(call, repeats=1):
    synchronize = Device.choose("cuda", "bfloat16").runtime.synchronize
    synchronize()
    started = perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (perf_counter() - started) / repeats


def measure_card(side=8192):
    """Bytes a second, read and written, in a large copy; and operations a second in a large bf16 product."""
    place = Device.choose("cuda", "bfloat16").place
    a, b = torch.randn(2, side, side).bfloat16().to(place)
    source, target = torch.zeros(2, 8 * side * side, dtype=torch.bfloat16, device=place)
    copy, product = (
        min(seconds_of(call, 10) for _ in range(3)) for call in (lambda: target.copy_(source), lambda: a @ b)
    )
    return {"bytes_per_second": 2 * source.nbytes / copy, "operations_per_second": 2 * side**3 / product}


def random_model(config):
    with Device.choose("cuda", "bfloat16").place:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save_model(config, folder):
    """Returns its parameters."""
    model = random_model(config)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model.num_parameters()


def time_decode(config, exact, card, rows=gpu_models.ROWS, context=gpu_models.CONTEXT, steps=NEW_TOKENS):
    gc.collect()  # a model's layers refer to themselves
    startup = start_backend(random_model(config), Device.choose("cuda", "bfloat16"), range(4, 28), exact)
    sampler = gpu_models.start_decoding(startup.backend, rows, context, steps)
    seconds = seconds_of(sampler.step, steps)
    return {
        "tokens_per_second": rows / seconds,
        "share_of_bandwidth": gpu_models.needed_bytes(startup.backend, rows, context)
        / (seconds * card["bytes_per_second"]),
        "is_exact": startup.why_inexact is None,
        "has_graphs": startup.backend.graphs is not None,
    }


def _after_the_first(rows, name):
    return fmean(row[name] for row in rows[1:])


def time_step(folder, exact, card, parameters, workload=WORKLOAD):
    """Of three whole steps, the last two. The share of the peak counts 6 operations a parameter and token."""
    gc.collect()  # a model's layers refer to themselves
    # The last checkpoint would take longer to write than the steps take to run.
    unsaved = patch.multiple(Trainer, save_checkpoint=DEFAULT, save_model=DEFAULT)
    with tempfile.TemporaryDirectory() as out, unsaved:
        rows = run_groupwise(folder, workload, 3, out, "cuda", exact)
    names = "seconds", "tokens_per_second/sampling", "tokens_per_second/training", "time/graph_capture"
    result = {name: _after_the_first(rows, name) for name in (*names, "memory/peak_gb")}
    share = 6 * parameters * result["tokens_per_second/training"] / card["operations_per_second"]
    return result | {"share_of_peak": share, "gap": max(row["same_weight_logprob_abs_diff"] for row in rows)}


def time_trl(folder, continuous, workload=WORKLOAD, device="cuda"):
    """With weights in bf16, which is its fastest."""
    rows_at_once = min(32, workload.prompts * 8)
    with tempfile.TemporaryDirectory() as out:
        rows = run_trl(folder, workload, 2, out, device, continuous, rows_at_once, "bfloat16")
    return {"seconds": _after_the_first(rows, "seconds")}


def time_vllm(folder):
    """The same rows and contexts as `time_decode`. The time of a prefill alone is taken off."""
    import vllm

    engine = vllm.LLM(folder, dtype="bfloat16", max_model_len=1024, enable_prefix_caching=False)
    config = transformers.AutoConfig.from_pretrained(folder)
    prompts = gpu_models.prompts(config, gpu_models.ROWS, gpu_models.CONTEXT, NEW_TOKENS)

    def seconds_for(tokens):
        settings = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False)
        started = perf_counter()
        engine.generate([{"prompt_token_ids": list(prompt)} for prompt in prompts], settings, use_tqdm=False)
        return perf_counter() - started

    _, prefill, whole = map(seconds_for, (8, 1, 1 + NEW_TOKENS))
    return {"tokens_per_second": gpu_models.ROWS * NEW_TOKENS / (whole - prefill)}

import subprocess
import sys

import numpy as np
import pytest
import torch

from groupwise.model import head as head_module
from groupwise.model.device import CPU
from groupwise.model.head import Draws, Head
from groupwise.model.kernels.plain import GREEDY
from groupwise.model.operators import Operators, kernels_for
from tests.reference import relative_error

OPERATORS = pytest.mark.parametrize(
    "operators", [Operators(**kernels_for(CPU, True)), Operators()], ids=["kernel", "plain"]
)


@OPERATORS
def test_sampler_and_learner_both_apply_the_temperature(operators):
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.eye(2)
    head, hidden, zero = Head(layer, 1.0, 0.0, operators), torch.tensor([[2.0, 0.0]]), np.array([0])

    @torch.no_grad()
    def draw(hidden, uniform, temperature):
        arrays = Draws([0], [uniform], [temperature]).arrays()
        return head.draw(hidden, [torch.from_numpy(array) for array in arrays], {})[:, 0].tolist()

    token, logprob, _ = draw(hidden, 0.5, 0.5)
    assert token == draw(torch.ones(1, 2), GREEDY, 1.0)[0] == 0  # a greedy tie
    assert logprob == head.score(hidden, zero, zero, 0.5).item() == pytest.approx(-0.01815, abs=1e-5)


@torch.no_grad()
def test_logits_of_bf16_weights_are_not_rounded_to_bf16():
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[64.0, 0.0625], [64.0, 0.0]]).bfloat16()
    logprobs = Head(layer, 1.0, 0.0, Operators()).distribution(torch.ones(1, 2).bfloat16(), 1.0)[0]
    assert (logprobs[0, 0] - logprobs[0, 1]).item() == pytest.approx(0.0625)


@OPERATORS
@pytest.mark.parametrize("chunk", [1, 150, 10**6])
@pytest.mark.parametrize("cap", [0.0, 1.5])
def test_the_gradient_in_chunks_is_autograds(operators, chunk, cap, monkeypatch):
    monkeypatch.setattr(head_module, "CHUNK_LOGITS", chunk)
    torch.manual_seed(0)
    layer, hidden, upstream = torch.nn.Linear(7, 50), torch.randn(12, 7, requires_grad=True), torch.randn(30)
    rows, targets = np.random.default_rng(0).integers(0, 11, (2, 30))
    logits = layer(hidden) * 2.0
    expected = (((logits / cap).tanh() * cap if cap else logits) / 0.7).log_softmax(-1)[rows, targets]
    actual = Head(layer, 2.0, cap, operators).score(hidden, rows, targets, 0.7)
    torch.testing.assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(value, [hidden, *layer.parameters()], upstream) for value in (actual, expected)
    )
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*gradients, strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_peak_memory_follows_the_chunk_and_not_the_tokens():
    script = """
import numpy as np, torch
from groupwise.model.head import Head
from groupwise.model.device import CPU
from groupwise.model.operators import Operators, kernels_for
hidden, rows = torch.randn(4096, 4, requires_grad=True), np.arange(4096)
head = Head(torch.nn.Linear(4, 150_000, bias=False), 1.0, 0.0, Operators(**kernels_for(CPU, True)))
head.score(hidden, rows, rows, 1.0).sum().backward()
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    kilobytes = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert kilobytes < 1_800_000  # all the logits would take 2,400,000

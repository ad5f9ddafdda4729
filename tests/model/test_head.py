import subprocess
import sys

import numpy as np
import pytest
import torch

from groupwise.model import head as head_module
from groupwise.model.head import Head
from groupwise.model.operators import PLAIN, compiled_operators
from tests.reference import relative_error

OPERATORS = pytest.mark.parametrize("operators", [compiled_operators(), PLAIN], ids=["kernel", "plain"])


@OPERATORS
def test_sampler_and_learner_both_apply_the_temperature(operators):
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.eye(2)
    head, hidden, zero = Head(layer, 1.0, 0.0, operators), torch.tensor([[2.0, 0.0]]), np.array([0])
    with torch.no_grad():
        drawn = head.draw(hidden, zero, np.array([0.5]), 0.5)
        assert head.draw(torch.ones(1, 2), zero, np.array([0.99]), 0.0).tokens == [0]  # a greedy tie
    assert drawn.tokens == [0]
    assert (
        drawn.logprobs[0] == head.score(hidden, zero, zero, 0.5).item() == pytest.approx(-0.01815, abs=1e-5)
    )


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
from groupwise.model.operators import compiled_operators
hidden, rows = torch.randn(2 * 4096, 4, requires_grad=True), np.arange(2 * 4096)
head = Head(torch.nn.Linear(4, 150_000, bias=False), 1.0, 0.0, compiled_operators())
head.score(hidden, rows, rows, 1.0).sum().backward()
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    kilobytes = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert kilobytes < 1_800_000  # all the logits would take 4,800,000

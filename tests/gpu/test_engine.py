"""Sampler and learner together on the device: exactness, graphs, and what the start-up check leaves out."""

import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from groupwise.model import paged_decoder
from groupwise.model.backend import Scored
from groupwise.model.kernels import plain
from groupwise.model.nucleus import Nucleus
from groupwise.model.paged_decoder import PagedDecoder
from groupwise.model.runtime import Graphs
from groupwise.model.startup import _use_graphs
from tests import reference, tiny
from tests.reference import off_policy_episodes, relative_error, take_gradient
from tests.sampling.test_engine import random_requests, sample


def short_requests(seed):
    """Two groups. Their replies cross a page."""
    return [
        replace(request, prompt=(request.prompt * 13)[: 11 + index // 3], max_tokens=3 + index)
        for index, request in enumerate(random_requests(seed)[:6])
    ]


@pytest.fixture
def quick_graph_check(bf16, monkeypatch):
    """For tests that never sample. On the simulated device, start-up checks the graphs with idle kernels.

    That still finds a wait or a copy in a step. Interpreting them would take most of such a test's time.
    """
    if bf16.place.type != "cuda":
        monkeypatch.setattr("groupwise.model.startup._use_graphs", bf16.runtime.only_counting()(_use_graphs))


def learners_logprobs(backend, requests, replies):
    rows = [np.array(request.prompt + reply.ids) for request, reply in zip(requests, replies, strict=True)]
    scored = [Scored(row, np.arange(len(r.prompt), len(row))) for row, r in zip(rows, requests, strict=True)]
    return backend(scored, requests[0].temperature).tolist()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3", "bfloat16"),
        ("gemma2", "bfloat16"),
        ("qwen2", "float32"),
        ("qwen3-next", "bfloat16"),
        ("gpt-oss", "bfloat16"),
    ],
)
def test_an_exact_run_has_the_same_bits_in_any_batch_and_in_the_learner(bf16, family, dtype, monkeypatch):
    startup = tiny.start(family, replace(bf16, dtype=getattr(torch, dtype)), exact=True)
    backend, requests = startup.backend, short_requests(len(family))
    assert (startup.why_inexact, backend.graphs) == (None, bf16.runtime.graphs)
    replies = sample(backend, requests)
    assert learners_logprobs(backend, requests, replies) == [p for reply in replies for p in reply.logprobs]

    monkeypatch.setattr(paged_decoder, "PREFILL_TOKENS", 7)
    backend.graphs, order = None, random.Random(0).sample(range(6), 6)
    again = sample(backend, [requests[index] for index in order], cache_tokens=64)
    assert again == [replies[index] for index in order]


@pytest.mark.usefixtures("quick_graph_check")
@pytest.mark.parametrize(
    ("family", "dtype", "exact", "tolerance"),
    [
        ("qwen3", "float32", True, 1e-4),
        ("gpt2", "float32", True, 1e-4),
        ("gemma2", "float32", False, 1e-4),
        ("llama", "bfloat16", False, 0.1),
        ("moe", "bfloat16", False, 0.3),
        ("hybrid", "bfloat16", False, 0.3),
        ("rows", "bfloat16", False, 0.3),
        ("hybrid-moe", "float32", True, 1e-4),
        ("gpt-oss", "float32", True, 1e-4),
        ("lfm2", "float32", True, 1e-4),
    ],
)
def test_the_gradient_is_the_plain_references(configure, bf16, messages, family, dtype, exact, tolerance):
    backend, stock = (
        tiny.backend(family, replace(bf16, dtype=getattr(torch, dtype)), exact),
        tiny.model(family),
    )
    assert not [record for record in messages.records if record.name.startswith("groupwise")]
    episodes = off_policy_episodes(stock, spread=0)
    tiny.learner(configure("train.micro_batch_tokens=40"), backend).accumulate(episodes, 0)
    assert relative_error(take_gradient(backend.model), reference.gradient(stock, episodes)) < tolerance


@pytest.mark.usefixtures("quick_kernels")
@pytest.mark.parametrize("family", ["qwen3", "hybrid-moe"])
def test_replays_give_what_eager_steps_give_through_stops_preemption_and_nuclei(bf16, family):
    backend, requests = tiny.backend(family, bf16), random_requests(1, 40) + random_requests(2, 40)
    requests[3], requests[7] = (
        replace(requests[3], nucleus=Nucleus(5, 0.9, 0)),
        replace(requests[7], temperature=0),
    )
    assert backend.graphs is bf16.runtime.graphs
    replayed = sample(backend, requests, cache_tokens=500)
    backend.graphs = Graphs
    assert sample(backend, requests, cache_tokens=500) == replayed
    assert {reply.truncated for reply in replayed} == {True, False}


@pytest.mark.usefixtures("quick_kernels")
@pytest.mark.parametrize(("fault", "words"), [("rebound", "differs from the eager"), ("sync", "synchroniz")])
def test_a_step_that_cannot_be_replayed_is_named_and_runs_eagerly(bf16, monkeypatch, messages, fault, words):
    decode, forward, held = PagedDecoder.decode, PagedDecoder._forward, []

    def rebinding(self, *arguments):
        if self.graphs and type(self.graphs) is not Graphs:
            held.append(self._inputs)  # or a real graph would read freed memory
            self._inputs = self._inputs.clone()
        return decode(self, *arguments)

    def waiting(self, tokens, *others):
        int(tokens.max())
        return forward(self, tokens, *others)

    monkeypatch.setattr(
        PagedDecoder, *(("decode", rebinding) if fault == "rebound" else ("_forward", waiting))
    )
    backend = tiny.backend("llama", bf16)
    assert backend.graphs is None
    assert messages.text.count("cannot be graphs") == messages.text.count(words) == 1
    assert all(reply.ids for reply in sample(backend, short_requests(0)))


@pytest.mark.usefixtures("quick_graph_check")
def test_a_tensor_left_on_the_host_is_refused(bf16, monkeypatch, messages):
    from groupwise.model.kernels.cuda import rotary

    rotate = rotary.rotate
    monkeypatch.setattr(rotary, "rotate", lambda q, k, cos, sin: rotate(q, k, cos.cpu(), sin))
    assert tiny.backend("llama", bf16).head.operators.rotate is plain.rotate
    assert "rotate (Pointer argument" in messages.text
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=bf16.place) + torch.ones(2)


@pytest.mark.usefixtures("quick_graph_check")
def test_a_product_whose_order_follows_the_batch_is_left_out_of_an_exact_run(bf16, monkeypatch, messages):
    from groupwise.model.kernels.cuda import product

    logits = product.logits

    def split_for_few_rows(hidden, weight, bias):
        if len(hidden) > 16:
            return logits(hidden, weight, bias)
        return sum(
            logits(x, part, bias) for x, part in zip(hidden.chunk(2, 1), weight.chunk(2, 1), strict=True)
        )

    monkeypatch.setattr(product, "logits", split_for_few_rows)
    startup = tiny.start("llama", bf16, exact=True)
    assert "logits (its results depend on the batch)" in messages.text
    assert startup.why_inexact == "plain PyTorch runs logits"


def test_without_triton_the_twins_run(bf16, monkeypatch, messages):
    monkeypatch.setitem(sys.modules, "groupwise.model.kernels.cuda", None)
    backend, requests = tiny.backend("gemma2", bf16), short_requests(0)
    replies = sample(backend, requests)
    sampled = [logprob for reply in replies for logprob in reply.logprobs]
    assert learners_logprobs(backend, requests, replies) == pytest.approx(sampled, abs=0.1)
    assert (backend.graphs, messages.text.count("kernels cannot be loaded")) == (None, 1)

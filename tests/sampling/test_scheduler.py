"""The pool of pages under pressure: admission, preemption, kept turns, and steps that run ahead."""

import random
from dataclasses import replace

import pytest

from groupwise.model.kv_cache import PagePool
from groupwise.model.runtime import Graphs
from groupwise.model.versions import Versions
from groupwise.model.weights import Snapshot
from groupwise.sampling.engine import LocalSampler
from groupwise.sampling.fair_scheduler import FairScheduler
from groupwise.sampling.sampler import Request
from groupwise.sampling.scheduler import Scheduler
from tests import tiny
from tests.sampling.test_engine import VOCABULARY, random_requests, sample, spy_on

ENDLESS = replace(VOCABULARY, stop_ids=frozenset())


def run(sampler, requests):
    futures = [sampler.submit(request) for request in requests]
    while sampler.step():
        pass
    return [future.result(0) for future in futures]


def test_a_page_is_free_when_its_last_reference_goes():
    pool = PagePool(3)
    first, second = pool.allocate(2)
    pool.retain([first])
    pool.release([first, second])
    assert (pool.free, sorted([first, *pool.allocate(2)])) == (2, [1, 2, 3])
    with pytest.raises(ValueError, match="0 are free"):
        pool.allocate(1)


def test_sequences_are_admitted_on_what_they_need_now():
    backend = tiny.backend()
    passes, backend.graphs = spy_on(backend), None
    requests = [Request((4 + key, 5), 400, 1.0, key, 0) for key in range(8)]
    sampler = LocalSampler(backend, ENDLESS, cache_tokens=512)
    for request in requests:
        sampler.submit(request)
    sampler.step()
    assert passes == [(16, 512), (8, 512)]


@pytest.mark.parametrize("family", ["llama", "hybrid", "lfm2", "rows"])
def test_preempted_sequences_are_run_again_and_no_token_changes(family, monkeypatch):
    backend, preempt, victims = tiny.backend(family), Scheduler._preempt_one, []
    backend.pads_prompts = False
    monkeypatch.setattr(
        Scheduler, "_preempt_one", lambda *a, **k: victims.append(preempt(*a, **k)) or victims[-1]
    )
    requests = [Request((1, 5, 6 + key // 3), 70, 1.0, key, 0) for key in range(6)]
    roomy = run(LocalSampler(backend, ENDLESS), requests)
    assert not any(victims)
    tight = run(LocalSampler(backend, ENDLESS, cache_tokens=256), requests)
    assert any(victims)
    assert [reply.ids for reply in tight] == [reply.ids for reply in roomy]
    assert family == "rows" or tight == roomy


def test_one_sequence_that_outgrows_the_budget_gets_a_larger_pool():
    requests = [Request(tuple(range(4, 44)), 90, 1.0, key, 0) for key in range(2)]
    backend = tiny.backend()
    assert run(LocalSampler(backend, ENDLESS, cache_tokens=16), requests) == run(
        LocalSampler(backend, ENDLESS), requests
    )


def test_a_token_of_prompts_that_branch_inside_a_page_is_computed_once():
    backend, trunk = tiny.backend(), tuple(range(4, 41))
    prompts = [trunk[:20], (*trunk[:22], 4), (*trunk[:22], 4, 5, 6), (*trunk[:22], 4, 5, 7), trunk]
    requests = [Request(prompt, 1, 1.0, 0, 0) for prompt in prompts]
    alone = [sample(backend, [request])[0] for request in requests]
    passes = spy_on(backend)
    assert sample(backend, requests) == alone
    assert sum(tokens for tokens, _ in passes) == len(trunk) + 4


def test_a_hybrid_computes_a_shared_system_prompt_once():
    backend, system = tiny.backend("hybrid"), tuple(range(4, 41))
    requests = [Request((*system, *[4 + key] * 12), 1, 1.0, key, 0) for key in range(4)]
    alone = [sample(backend, [request])[0] for request in requests]
    passes = spy_on(backend)
    assert sample(backend, requests) == alone
    assert sum(tokens for tokens, _ in passes) == len(system) + 4 * 12


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("rewritten", [0, 3], ids=["extended", "rewritten"])
def test_a_hybrids_next_turn_goes_on_from_the_state_of_the_last(rewritten, runs_ahead):
    """A template may write the end of the last prompt anew, as those do that drop the reasoning."""
    backend, prompt, replies = tiny.backend("hybrid"), tuple(range(4, 34)), {}
    backend.graphs = Graphs if runs_ahead else None
    sampler, passes = LocalSampler(backend, VOCABULARY), spy_on(backend)
    for turn in range(20):
        [reply] = run(sampler, [request := Request(prompt, 6, 1.0, turn, 0, episode="e")])
        replies[replace(request, episode=None)] = reply
        prompt = (*prompt[: len(prompt) - rewritten], *reply.ids, *range(10, 24))
    # With graphs a step is padded to 16 rows, of which one is the sequence's.
    computed = sum(
        1 if runs_ahead and tokens == 16 and step else tokens for step, (tokens, _) in enumerate(passes)
    )
    assert computed <= len(prompt) + 20 * (8 + 6) * bool(rewritten)
    assert sample(backend, list(replies)) == list(replies.values())


@pytest.mark.parametrize(("seed", "runs_ahead"), [(seed, seed % 4 in (1, 2)) for seed in range(10)])
@pytest.mark.parametrize("family", ["gemma2", "hybrid"])
def test_any_mix_of_turns_versions_and_cancellations_gives_the_lone_bits_and_frees_every_page(
    family, seed, runs_ahead, monkeypatch
):
    generator, backend = random.Random(seed), tiny.backend(family)
    if family == "hybrid":
        states, decoder = [2, 3, 5, 9, 60][seed // 2], backend.decoder
        monkeypatch.setattr(backend, "decoder", lambda pages, rows, _: decoder(pages, rows, states))
    versions = Versions(backend.model, max_lag=1)
    versions.keep_current()
    backend.model.model.norm.weight.data += 0.3
    versions.current = 1
    limits = {"cache_tokens": generator.choice([64, 200, 600]), "max_replies": generator.randint(2, 14)}
    limits["scheduler"] = Scheduler if seed % 2 else FairScheduler
    sampler, pending, finished = LocalSampler(backend, VOCABULARY, versions, **limits), {}, []
    backend.graphs = Graphs if runs_ahead else None
    requests = [
        replace(request, version=index // 3 % 2, episode=index, temperature=generator.choice([0, 0.7, 0.7]))
        for index, request in enumerate(random_requests(seed, 40))
    ]
    requests = [replace(request, owner=request.episode // 3) for request in requests]
    while requests or pending:
        for _ in range(min(len(requests), generator.choice([0, 0, 1, 5]))):
            request = requests.pop()
            pending[sampler.submit(request)] = request
        sampler.step()
        if pending and generator.random() < 0.02:
            generator.choice(list(pending)).cancel()
        if generator.random() < 0.02:
            sampler.sleep()
        for future in [future for future in pending if future.done()]:
            request = pending.pop(future)
            finished += [] if future.cancelled() else [(request, future.result())]
            if not future.cancelled() and len(request.prompt) < 70:
                requests.append(replace(request, prompt=(*request.prompt, *future.result().ids, 8, 8)))
            else:
                sampler.release(request.episode)
    while sampler.step():
        pass
    assert not sampler._scheduler or sampler._scheduler.decoder.pool.used == 0
    if family == "hybrid" and sampler._scheduler:
        assert sampler._scheduler.decoder._states._pool.free == states
    backend.graphs = None
    for request, reply in generator.sample(finished, 12):
        assert run(LocalSampler(backend, VOCABULARY, versions), [replace(request, episode=None)]) == [reply]


def test_with_graphs_a_step_starts_before_the_last_ones_draws_are_read(monkeypatch):
    backend, order = tiny.backend(), []
    backend.graphs, extend = Graphs, backend.extend
    backend.extend = lambda *arguments: order.append("step") or extend(*arguments)
    run(
        LocalSampler(backend, ENDLESS),
        [Request((1,), 4, 1.0, 0, 0, listener=lambda *_: order.append("read"))],
    )
    assert order == ["step", "read", "step", "step", "read", "step", "read", "read"]


def test_a_stream_of_requests_for_the_model_does_not_starve_an_adapter():
    backend = tiny.backend()
    versions = Versions(backend.model)
    adapter = versions.add(Snapshot.take(backend.model))
    sampler = LocalSampler(backend, ENDLESS, versions, scheduler=FairScheduler)
    for step in range(30):
        sampler.submit(Request((1, 5), 20, 1.0, step, 0))
        if step == 2:
            waiting = sampler.submit(Request((1, 6), 2, 1.0, 0, adapter))
        sampler.step()
    assert waiting.done()


def test_a_cancelled_prompt_that_did_not_fit_holds_up_no_other():
    sampler = LocalSampler(tiny.backend(), ENDLESS, cache_tokens=256)
    long, large = (sampler.submit(Request((size % 9,) * size, 200, 1.0, 0, 0)) for size in (2, 250))
    sampler.step()
    large.cancel()
    short = sampler.submit(Request((1, 6), 2, 1.0, 0, 0))
    for _ in range(12):
        sampler.step()
    assert (short.done(), long.done()) == (True, False)


def test_a_capture_that_fails_in_a_run_is_named_once_and_costs_no_token(messages):
    class Failing(Graphs):
        def _capture(self, step):
            raise RuntimeError("operation not permitted when stream is capturing")

    backend, requests = tiny.backend(), random_requests(0)
    wanted, backend.graphs, sampler = sample(backend, requests), Failing, LocalSampler(backend, VOCABULARY)
    for _ in range(2):
        assert run(sampler, requests) == wanted
        sampler.sleep()
    assert messages.text.count("could not be captured") == 1


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_reply_that_is_under_way_during_an_update_keeps_its_versions_weights(family):
    backend, request = tiny.backend(family), Request((1, 5, 6), 12, 1.0, 0, 0)
    [expected] = run(LocalSampler(backend, ENDLESS), [request])
    assert backend.graphs
    versions = Versions(backend.model, max_lag=1)
    sampler = LocalSampler(backend, ENDLESS, versions)
    reply = sampler.submit(request)
    for _ in range(4):
        sampler.step()
    versions.keep_current()
    backend.model.model.norm.weight.data += 0.3
    sampler.update_weights(1)
    run(sampler, [])
    assert reply.result(0) == expected

import subprocess
import sys
from contextlib import suppress
from statistics import fmean

import httpx
import openai
import pytest

from groupwise.chat.template import Chat
from tests import toy

AGENT = """
import sys
from openai import OpenAI

# One process and one client serve all episodes, because making either takes longer than a step.
shared = OpenAI(api_key="none")
for line in sys.stdin:
    base_url, key, prompt = line.rstrip("\\n").split("\\t")
    client = shared.with_options(base_url=base_url, api_key=key)
    messages = [{"role": "user", "content": prompt}]
    for turn in range(2):
        answer = client.chat.completions.create(model="gpt", messages=messages, temperature=0)
        messages += [answer.choices[0].message, {"role": "user", "content": f"more {turn}"}]
    print(sum(letter in "aeiou" for item in messages[1::2] for letter in item.content) / 8, flush=True)
"""
CLIENT = openai.OpenAI(api_key="none", max_retries=0)


def client_of(rollout):
    return CLIENT.with_options(base_url=rollout.base_url, api_key=rollout.api_key)


def test_an_agent_in_a_subprocess_is_trained_just_as_an_episode_function_is(configure):
    config = configure(
        "train.steps=8", "train.learning_rate=0.02", "eval.problems=0", "rollout.concurrency=1"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", AGENT], **pipes) as agent:

        async def episode(problem, rollout):
            print(
                rollout.base_url, rollout.api_key, problem["prompt"], sep="\t", file=agent.stdin, flush=True
            )
            return float(agent.stdout.readline())

        run = toy.play(config, episode)
    rewards = [row["reward"] for row in run.metrics]
    assert fmean(rewards[-2:]) > 2 * fmean(rewards[:2])
    assert toy.evidence(run) == toy.evidence(toy.play(config, lambda *given: toy.talk(*given, turns=2)))


def test_a_key_opens_its_own_episode_alone_and_only_while_that_lasts(configure):
    doors, refusals = [], []

    def status(url, key):
        body = {"messages": [{"role": "user", "content": "x"}]}
        return httpx.post(
            f"{url}/chat/completions", json=body, headers={"authorization": f"Bearer {key}"}
        ).status_code

    async def episode(problem, rollout):
        for url, key in doors[-1:]:
            refusals.extend([status(url, key), status(rollout.base_url, key), status(url, rollout.api_key)])
        doors.append((rollout.base_url, rollout.api_key))
        messages = [{"role": "developer", "content": rollout.api_key}, {"role": "user", "content": "x"}]
        stream = client_of(rollout).chat.completions.create(
            model="m", messages=messages, stream=True, n=2, max_tokens=999
        )
        return len([chunk.choices[0].delta.content for chunk in stream])

    run = toy.play(configure("train.steps=1", "eval.problems=0", "rollout.concurrency=1"), episode)
    assert refusals == [401] * 21
    assert all(url.startswith("http://127.0.0.1:") for url, _ in doors)
    assert {len(row["turns"]) for row in run.rollouts} == {2}
    assert max(len(turn["completion_ids"]) for row in run.rollouts for turn in row["turns"]) == 8
    assert not any(key in str(run.rollouts) for _, key in doors)
    with pytest.raises(httpx.ConnectError):
        status(*doors[-1])


def test_an_agent_that_falls_over_the_turn_limit_is_truncated_and_no_bug(configure):
    async def episode(problem, rollout):
        while True:
            client_of(rollout).chat.completions.create(model="m", messages=[{"role": "user", "content": "x"}])

    run = toy.play(configure("train.steps=1", "eval.problems=0", "rollout.max_turns=2"), episode)
    assert {(row["outcome"], len(row["turns"])) for row in run.rollouts} == {("truncated", 2)}


def test_megabytes_from_an_agent_are_refused_with_little_of_them_tokenised(configure, monkeypatch):
    sizes, codes, encode = [], [], Chat.encode_part
    monkeypatch.setattr(Chat, "encode_part", lambda self, text: sizes.append(len(text)) or encode(self, text))

    def agent(problem, rollout):
        client, messages = client_of(rollout), [{"role": "user", "content": "hello"}]
        reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
        messages += [reply, {"role": "user", "content": "word " * 200_000}]
        try:
            client.chat.completions.create(model="m", messages=messages)
        except openai.BadRequestError as error:
            codes.append(error.code)
        return rollout.sample

    toy.play(
        configure("train.steps=1", "eval.problems=0", "rollout.prompts=1", "rollout.group_size=2"), agent
    )
    assert codes == ["context_length_exceeded"] * 2
    assert 10_000 < sum(sizes) < 200_000


def test_a_samplers_failure_censors_the_episode_whatever_the_agent_makes_of_it(configure, served):
    server = served()
    submit = server.engine.submit
    server.engine.submit = lambda requests, model: 1 / 0 if requests[0].stop else submit(requests, model)

    async def episode(problem, rollout):
        with suppress(openai.APIError):
            messages, stop = [{"role": "user", "content": "x"}], None if rollout.sample else "x"
            client_of(rollout).chat.completions.create(model="m", messages=messages, stop=stop)
        return 0.0

    settings = "train.steps=1", "eval.problems=0", "rollout.prompts=1", f"sampler.base_url={server.url}"
    run = toy.play(configure(*settings), episode)
    assert [row["reason"] for row in run.rollouts] == ["infrastructure", None, None, None]

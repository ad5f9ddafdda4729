"""The policy cannot multiply such numbers, but it can learn to ask a tool and to pass its answer on."""

import re


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


# So small a model needs to see it done. Every episode shares these tokens, so they are computed once.
CALL = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 214, "b": 37}}}
EXAMPLE = [
    {"role": "user", "content": "What is 214 times 37?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "7918"},
    {"role": "assistant", "content": "It is 7918."},
]


async def episode(problem, rollout):
    messages = [*EXAMPLE, {"role": "user", "content": problem["question"]}]
    reply = await rollout.chat(messages, tools=[multiply])
    called = bool(reply.tool_calls)
    while reply.tool_calls:
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = multiply(**call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        reply = await rollout.chat(messages, tools=[multiply])
    return {"correct": re.findall(r"\d+", reply.content)[-1:] == [problem["answer"]], "called": called}

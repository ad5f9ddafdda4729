def vowels(completions, **_):
    return [sum(letter in "aeiou" for letter in text) / 8 for text in completions]


async def talk(problem, rollout, turns=3):
    """An episode function that gives its own score."""
    messages, said = [{"role": "user", "content": problem["prompt"]}], ""
    for turn in range(turns):
        reply = await rollout.chat(messages)
        messages += [reply.message, {"role": "user", "content": f"more {turn}"}]
        said += reply.content
    return sum(letter in "aeiou" for letter in said) / 8

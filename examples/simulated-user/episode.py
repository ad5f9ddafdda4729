"""The policy plays a user who steers a coding agent. Its code is kept for the judge, and never run."""

TURNS = 2
ROLE = (
    "You are building a {app} in Python with a coding assistant, and you want {goal}. "
    "Tell the assistant in one sentence what to do next. Write no code yourself."
)


async def episode(problem, rollout):
    # One conversation, seen from its two sides.
    ours = [
        {"role": "system", "content": ROLE.format(**problem)},
        {"role": "user", "content": "What shall I write?"},
    ]
    theirs = [{"role": "system", "content": "You are a coding assistant. Answer with short Python code."}]
    for _ in range(TURNS):
        request = await rollout.chat(ours)
        theirs.append({"role": "user", "content": request.content})
        work = await rollout.ask("agent", theirs)
        theirs.append(work.message)
        ours += [request.message, {"role": "user", "content": work.content}]
        (rollout.folder / "result.md").write_text(work.content, encoding="utf-8", errors="replace")

"""The conversations that SFT learns from: chats, completions, or a task's own solver."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from groupwise.config.schema import TaskConfig
from groupwise.episodes import Message, Problem
from groupwise.errors import UsageError
from groupwise.rewards import gym
from groupwise.rewards.countdown import Puzzle
from groupwise.tasks.columns import CHAT_COLUMNS, COMPLETION_COLUMNS, cell, choose_column, plain_name
from groupwise.tasks.countdown import solve
from groupwise.tasks.prompts import read_prompt
from groupwise.tasks.task import Task


def _said(text: str) -> list[Message]:
    return [{"role": "assistant", "content": text}]


def _completion(column: str, problem: Problem) -> list[Message]:
    value = cell(problem.columns, column)
    if value is None or not str(value).strip():
        raise ValueError(f'"{column}" is empty')
    reply = read_prompt(str(value) if isinstance(value, int | float) else value)
    if not isinstance(reply, str) and all(message["role"] != "assistant" for message in reply):
        raise ValueError(f'"{column}" has no message of the assistant')
    return _said(reply) if isinstance(reply, str) else reply


def _rest_of_chat(column: str, problem: Problem) -> list[Message]:
    chat = read_prompt(problem.columns[column])
    if isinstance(chat, str) or not any(message["role"] == "assistant" for message in chat[1:]):
        raise ValueError("the chat has no reply of the assistant")
    return chat[len(problem.prompt) :]


def _countdown(problem: Problem) -> list[Message]:
    if not (expression := solve(Puzzle(tuple(problem.columns["nums"]), problem.columns["target"]))):
        raise ValueError("the solver finds no answer")
    return _said(f"<answer>{expression}</answer>")


def _addition(problem: Problem) -> list[Message]:
    return _said(
        f"{str(problem.prompt).removeprefix('What is ').removesuffix('?')} = {problem.columns['answer']}"
    )


def _gym(problem: Problem) -> list[Message]:
    return _said(f"<answer>{_completion('answer', problem)[0]['content']}</answer>")


@dataclass(frozen=True)
class Teacher:
    replies: Callable[[Problem], list[Message]]  # what follows the prompt; raises ValueError if nothing does
    whole_chat: bool = False  # whether the assistant's turns inside the prompt are learnt too
    is_solver: bool = False

    @classmethod
    def of(cls, task: Task, settings: TaskConfig) -> Self:
        row, named = task.train[0].columns, settings.completion_column
        choose = partial(choose_column, row, "the data", "task.completion_column")
        if (
            not named
            and plain_name(task.prompt_column) in CHAT_COLUMNS
            and not choose(None, COMPLETION_COLUMNS[:1])
        ):
            return cls(partial(_rest_of_chat, str(task.prompt_column)), whole_chat=True)
        if column := choose(named, COMPLETION_COLUMNS[:3]):
            return cls(partial(_completion, column))
        if task.grader in ("countdown", "addition") or (task.grader or "").startswith(gym.PREFIX):
            return cls(
                {"countdown": _countdown, "addition": _addition}.get(task.grader or "", _gym), is_solver=True
            )
        if column := choose(None, COMPLETION_COLUMNS):
            return cls(partial(_completion, column))
        raise UsageError(
            'SFT needs replies to learn: a column "messages" of whole chats, or a column "completion". '
            "Name another with task.completion_column."
        )

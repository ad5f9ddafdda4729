"""The part of a command's input that can be read and checked without torch, which takes seconds to import."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from groupwise.config.schema import Config
from groupwise.episodes import Problem
from groupwise.rewards.maths import gold_fault
from groupwise.rewards.selection import Functions, Rewards, select_rewards
from groupwise.tasks.demonstrations import Teacher
from groupwise.tasks.task import Rows, Task, load_task

Kind = Literal["train", "sft"]


@dataclass(frozen=True)
class Request:
    config: Config
    task: Task
    rewards: Rewards
    teacher: Teacher | None  # for SFT

    @classmethod
    def read(
        cls,
        kind: Kind,
        config: Config,
        data: Rows | None = None,
        eval_data: Rows | None = None,
        functions: Functions = (),
    ) -> Self:
        task = load_task(config.task, data, eval_data, whole_chats=kind == "sft")
        task = replace(task, held_out=task.held_out[: config.eval.problems])
        rewards = Rewards((), (), None)
        if kind == "train" or config.rewards or functions or task.grader or config.eval.metric:
            rewards = select_rewards(config, functions, task.grader, task.columns)
        if rewards.compare_answers and "answer" in task.columns:
            mend = "Is task.answer_column the right one? For answers in prose, write a reward of your own."
            task = task.skipping(
                "unreadable_gold", gold_fault, "problems have an unreadable gold answer", mend
            )
        if kind == "train":
            return cls(config, task, rewards, None)
        teacher = Teacher.of(task, config.task)

        def fault(problem: Problem) -> str | None:
            try:
                teacher.replies(problem)
            except ValueError as error:
                return str(error)
            return None

        if not teacher.is_solver:  # solving all problems now would take long
            task = task.skipping(
                "no_reply", fault, "rows have nothing to learn", "Look at task.completion_column."
            )
        return cls(config, task, replace(rewards, training=()), teacher)

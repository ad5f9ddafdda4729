import random

import pytest

from groupwise import UsageError
from groupwise.config.schema import TaskConfig
from groupwise.tasks.order import ProblemStream
from groupwise.tasks.task import load_task
from tests.toy import ROWS


def ids(problems):
    return [problem.id for problem in problems]


def test_addition_holds_out_sums_that_are_new_either_way_round():
    task = load_task(TaskConfig(name="addition"))

    def terms(problem):
        return tuple(sorted(int(word) for word in problem.prompt[:-1].split() if word.isdigit()))

    assert len(task.held_out) == 256
    assert not set(map(terms, task.train)) & set(map(terms, task.held_out))
    assert all(sum(terms(problem)) == int(problem.columns["answer"]) for problem in task.train)


def test_the_split_follows_split_seed_and_not_the_order_of_the_file():
    shuffled = random.Random(0).sample(ROWS, len(ROWS))
    held_out = ids(load_task(TaskConfig(), ROWS).held_out)
    assert len(held_out) == 4
    assert ids(load_task(TaskConfig(), shuffled).held_out) == held_out
    assert ids(load_task(TaskConfig(split_seed=1), ROWS).held_out) != held_out


def test_no_copy_of_a_held_out_prompt_is_trained_on(messages):
    task = load_task(TaskConfig(holdout=5), ROWS * 3)
    assert not {problem.prompt for problem in task.train} & {problem.prompt for problem in task.held_out}
    assert len(set(ids(task.train))) == len(task.train) == 45
    assert len(load_task(TaskConfig(), ROWS, ROWS[:3]).train) == 17
    assert "3 problems are also in the evaluation data" in messages.text


def test_each_epoch_has_every_problem_once_in_a_new_order():
    problems = load_task(TaskConfig(holdout=0), ROWS).train
    stream = ProblemStream(problems, TaskConfig(), seed=1)
    first, second = (ids(stream.at(start + index)[0] for index in range(20)) for start in (0, 20))
    assert sorted(first) == sorted(second) == sorted(ids(problems))
    assert first != second
    assert ProblemStream(problems, TaskConfig(order="file"), seed=1).at(23) == (problems[3], 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "b"', "line 3"),
        ('{"prompt": ""}', "line 3: the prompt is empty"),
        ('{"prompt": "b", "image": "cat.png"}', "line 3.*text only"),
        ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "line 3.*text only"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    (tmp_path / "d.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(UsageError, match=message):
        load_task(TaskConfig(data="d.jsonl"))


def test_a_question_is_held_out_however_the_other_file_spells_it():
    system = {"role": "system", "content": "Be brief."}
    chats = [{"prompt": [system, {"role": "user", "content": f" Say  {number}\n"}]} for number in range(3)]
    assert [problem.prompt for problem in load_task(TaskConfig(), ROWS[:5], chats).train] == [
        "say 3",
        "say 4",
    ]
    personas = [
        {"prompt": [{"role": "system", "content": name}, {"role": "user", "content": "Hi"}]} for name in "ab"
    ]
    assert all("-" not in name for name in ids(load_task(TaskConfig(holdout=0), personas).train))


def test_duplicates_and_conflicting_labels_are_reported_with_their_places(messages):
    load_task(TaskConfig(), [*ROWS, {"prompt": "say 1", "answer": "1.0"}])
    assert "1 duplicate rows, such as data, row 21, which repeats data, row 2" in messages.text
    assert "conflicting" not in messages.text
    load_task(TaskConfig(), [*ROWS, {"prompt": "say 2", "answer": "3"}])
    assert "conflicting answers: data, row 3 says '2', but data, row 21 says '3'" in messages.text


def test_deepmath_is_filtered_to_integers_and_ordered_easy_first():
    answers = ["7", "\\frac{1}{2}", "-3", "Yes", "\\dfrac{8}{2}", "x", "1,000"]
    rows = [
        {"question": f"q{n}", "final_answer": answer, "difficulty": 9 - n / 2}
        for n, answer in enumerate(answers)
    ]
    settings = TaskConfig(integer_answers=True, order="easy-first", holdout=0)
    stream = ProblemStream(load_task(settings, rows).train, settings, seed=0)
    assert [stream.at(index)[0].columns["answer"] for index in range(5)] == [
        "1,000",
        "\\dfrac{8}{2}",
        "-3",
        "7",
        "1,000",
    ]
    with pytest.raises(UsageError, match=r"task\.difficulty_column"):
        load_task(settings, ROWS)


def test_verls_layout_and_a_whole_chat_give_a_prompt_without_the_answer():
    question, reply = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}
    verl = load_task(TaskConfig(), [{"prompt": [question], "reward_model": {"ground_truth": "4"}}]).train[0]
    assert (verl.prompt, verl.columns["answer"]) == ([question], "4")
    assert load_task(TaskConfig(), [{"Messages": [question, reply]}]).train[0].prompt == [question]
    with pytest.raises(UsageError, match='both "Question" and "QUESTION"'):
        load_task(TaskConfig(), [{"Question": "a", "QUESTION": "b"}])


def test_a_question_is_held_out_under_every_system_prompt():
    def asked(system, question):
        return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": question}]}

    task = load_task(TaskConfig(), [asked("a", "1?"), asked("b", "1?"), asked("b", "2?")], [asked("a", "1?")])
    assert [problem.prompt[1]["content"] for problem in task.train] == ["2?"]


def test_whole_values_of_a_column_are_held_out():
    rows = [row | {"app": number % 5} for number, row in enumerate(ROWS)]
    task = load_task(TaskConfig(holdout=5, holdout_by="app"), rows)
    train, held_out = ({problem.columns["app"] for problem in part} for part in (task.train, task.held_out))
    assert (len(train), len(held_out), len(task.held_out), train & held_out) == (3, 2, 8, set())


def test_a_prompt_in_several_columns_is_put_together():
    alpaca = load_task(TaskConfig(), [{"instruction": "Add.", "input": "1, 2", "system": "Be brief."}]).train[
        0
    ]
    assert [message["content"] for message in alpaca.prompt] == ["Be brief.", "Add.\n\n1, 2"]
    assert (
        load_task(TaskConfig(), [{"Body": "Two pens.", "Question": "How many?"}]).train[0].prompt
        == "Two pens.\n\nHow many?"
    )

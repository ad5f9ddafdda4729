import csv
import io
import json
import random
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from groupwise import UsageError
from groupwise.config.schema import TaskConfig
from groupwise.tasks.task import load_task

PAIRS = [("Caf\u00e9: 1, 2; or 3?", "3"), ('Say "half"\nof 5 \u20ac', "2.5"), ("And 40 + 2?", "42")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), pairs=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return text.getvalue()


def read(name, content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    problems = load_task(TaskConfig(data=name, holdout=0, **settings)).train
    return [(problem.prompt, str(problem.columns.get("answer"))) for problem in problems]


SAVED = {
    "d.jsonl": LINES,
    "bom-crlf.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-unmarked.jsonl": LINES.encode("utf-16-be"),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({name: {str(n): row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
    "numbers.json": json.dumps(
        [{"Problem": question, "Final Answer": json.loads(answer)} for question, answer in PAIRS]
    ),
    "d.csv": table(),
    "d.tsv": table("\t"),
    "tabs.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "windows.csv": table(";", (" QUESTION", "Answer "), [(q, a.replace(".", ",")) for q, a in PAIRS]).encode(
        "cp1252"
    ),
    "title.csv": "Sums, week 3\n,\n\n" + table() + ",\n,\n",
    "hint.csv": "sep=|\n" + table("|"),
    "margins.csv": table(
        ",", ("", "question", "answer", ""), [(n, *pair, "") for n, pair in enumerate(PAIRS)]
    ),
    "joined.csv": table(pairs=PAIRS[:1]) + table(pairs=PAIRS[1:]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name):
    assert read(name, SAVED[name]) == PAIRS


def test_the_chosen_columns_are_named(messages):
    read("numbers.json", SAVED["numbers.json"])
    assert 'prompts from "Problem" and answers from "Final Answer"' in messages.text
    assert read("d.csv", "Title\na,b\nx,1\n", prompt_column="A", answer_column="b") == [("x", "1")]


def test_a_chat_in_a_cell_is_a_chat_and_a_list_of_roots_is_no_decimal():
    chat = [{"role": "user", "content": "Roots?"}]
    rows = [(json.dumps(chat), "1,2"), (str(chat * 2), r"\pi")]
    assert read("d.csv", table(";", ("prompt", "answer"), rows)) == [(chat, "1,2"), (chat * 2, r"\pi")]


BROKEN = {
    "ragged.csv": ("question,answer\na,1\nb,c,2\n", "line 3: 3 cells"),
    "cut.csv": ("question,answer\na,1\nb", "line 3: 1 cell"),
    "quote.csv": ('question,answer\na,1\n"b,2\nc,3\n', "line 3: a quote is not closed"),
    "twice.csv": ("question,answer,answer\na,1,2\n", 'line 1: two columns are named "answer"'),
    "ambiguous.csv": ("question;answer\na;1\nb;1,234\n", "line 3.*decimal mark or a thousands mark"),
    "unnamed.csv": ("a,b\n1,2\n", "no prompt column among: a, b"),
    "cut.jsonl": (LINES[:-9], "line 3: not valid JSON"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-1], "never closed"),
    "mixed.jsonl": (LINES.encode() + b'{"question": "\xe9"}', "line 4: this is not UTF-8"),
    "deep.jsonl": (LINES + '{"question": "a", "x": ' + "[" * 99 + "]" * 99 + "}", "line 4.*64 levels"),
    "deeper.jsonl": (LINES + '{"x": ' + "[" * 10**6, "line 4.*64 levels"),
    "empty.jsonl": ("\n", "has no rows"),
    "book.csv": (b"PK\x03\x04...", "spreadsheet"),
    "cut.parquet": (b"PAR1...", "damaged"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_or_ambiguous_file_gets_a_message_with_its_line(name):
    with pytest.raises(UsageError, match=BROKEN[name][1]):
        read(name, BROKEN[name][0])


@pytest.mark.parametrize(("name", "form"), [("d.jsonl", '\n{"prompt": "%s"}'), ("d.csv", "prompt\n%s")])
def test_a_long_row_is_read_and_an_oversized_one_refused(name, form):
    assert len(read(name, form % ("a" * 10**6))[0][0]) == 10**6
    with pytest.raises(UsageError, match=r"line 2.*larger than the limit"):
        read(name, form % ("a" * 17 * 10**6))
    assert csv.field_size_limit() == 131072


def test_damaged_bytes_give_rows_or_a_message_and_never_a_crash():
    generator, outcomes = random.Random(0), set()
    for _ in range(1500):
        name = generator.choice(list(SAVED))
        raw = bytearray(SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode())
        for _ in range(generator.randrange(1, 4)):
            start = generator.randrange(len(raw) + 1)
            raw[start : start + generator.randrange(9)] = generator.choice(
                [b"", b'"', b"\n", b"[", b"]", b"{}", b",", b"\0", b"\xff", b"1"]
            )
        outcome = "refused"
        with suppress(UsageError):
            outcome = "read" if read(name, bytes(raw)) else "empty"
        outcomes.add(outcome)
    assert outcomes == {"read", "refused"}


def test_a_folder_gives_its_training_split_and_its_test_split_when_asked(tmp_path):
    (tmp_path / "set/main").mkdir(parents=True)
    for name, row in zip(
        ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"], ROWS, strict=True
    ):
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"set/main/{name}.parquet")
    assert read("set") == PAIRS[:2]
    assert [problem.prompt for problem in load_task(TaskConfig(data="set", eval_split="test")).held_out] == [
        PAIRS[2][0]
    ]
    with pytest.raises(UsageError, match='no split "dev"'):
        read("set", split="dev")


def test_a_folder_with_a_file_a_problem_and_one_that_datasets_saved(tmp_path):
    import datasets

    (tmp_path / "MATH/train/algebra").mkdir(parents=True)
    for number, (question, answer) in enumerate(PAIRS):
        (tmp_path / f"MATH/train/algebra/{number}.json").write_text(
            json.dumps({"problem": question, "solution": answer}, indent=4)
        )
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    assert read("MATH") == read("saved") == PAIRS


def test_a_hub_id_goes_to_datasets_with_its_subset_and_split(tmp_path, monkeypatch):
    import datasets

    for subset, rows in (("main", ROWS), ("socratic", ROWS[:1])):
        (tmp_path / "mirror" / subset).mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "mirror" / subset / "train.parquet")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/*\n" for name in ("main", "socratic"))
    (tmp_path / "mirror/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for name in ("load_dataset", "get_dataset_config_names"):
        real = getattr(datasets, name)
        monkeypatch.setattr(datasets, name, lambda _, *rest, real=real: real(str(tmp_path / "mirror"), *rest))
    assert (read("org/sums"), read("org/sums", subset="socratic")) == (PAIRS, PAIRS[:1])
    with pytest.raises(UsageError, match="socratic"):
        read("org/sums", subset="absent")


def test_a_test_split_is_never_trained_on_however_it_is_marked():
    Path("set").mkdir()
    for name, row in zip(["training", "train2", "testset"], ROWS, strict=True):
        Path(f"set/{name}.jsonl").write_text(json.dumps(row))
    assert sorted(read("set")) == sorted(PAIRS[:2])
    assert read("both.json", json.dumps({"train": ROWS[:2], "test": ROWS[2:]})) == PAIRS[:2]
    marked = [(*pair, split) for pair, split in zip(PAIRS, ["train", "train", "test"], strict=True)]
    assert read("both.csv", table(header=("question", "answer", "Split"), pairs=marked)) == PAIRS[:2]
    assert read("both.csv", split="test") == PAIRS[2:]

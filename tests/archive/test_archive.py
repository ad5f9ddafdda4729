import hashlib
import io
import json
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
import yaml
import zstandard

from groupwise.archive.inventory import Inventory, Member
from groupwise.runs.folder import locked
from tests.forks import sabotaged
from tests.toy import ROWS, train

pytestmark = pytest.mark.usefixtures("project")

KEY = "sk-proj-" + "Ab1" * 12


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


@pytest.fixture
def run(command):
    assert command("train", "c.toml")[0] == 0
    Path("o/episodes/batch-000000/0-0").mkdir(parents=True)
    Path(f"o/episodes/batch-000000/0-0/{'é' * 90}\n.txt").write_text("kept")
    Path("o/episodes/batch-000000/0-0/link").symlink_to(Path("c.toml").absolute())
    return Path("o")


def test_a_restored_run_gives_the_same_report_and_replays_unchanged_with_the_original_gone(run, command):
    command("check", "c.toml", "--run", run)
    command("replay", run)
    command("report", run)
    Path("notes.md").write_text("notes")
    before = files(run)
    assert command("archive", "create", run, "a", "--add", "notes.md")[0] == 0
    parts = {"rollouts", "training", "evaluations", "canaries", "replays", "task-and-code", "extra"}
    assert {path.name for path in Path("a").iterdir()} == {
        "README.md",
        "SHA256SUMS",
        "SOURCE_INVENTORY.txt",
        *(f"{part}.tar.zst" for part in parts),
    }
    shutil.rmtree(run)
    for name in ("r.py", "d.jsonl", "c.toml"):
        Path(name).unlink()
    assert command("archive", "restore", "a", "far/away")[0] == 0
    left_out = ("model/", "checkpoint-", ".lock", "episodes/batch-000000/0-0/link")
    kept = {name: content for name, content in before.items() if not name.startswith(left_out)}
    assert files("far/away/o") == kept | {"extra/notes.md": b"notes"}
    assert command("report", "far/away/o", "--out", "again.html")[0] == 0
    assert Path("again.html").read_bytes() == before["report.html"]
    status, out, _ = command("replay", "far/away/o", "--json")
    assert (status, json.loads(out)["episodes"], json.loads(out)["not_replayable"]) == (0, 16, {})
    assert command("archive", "restore", "a", "far/away")[0] == 2
    inventory, card = Path("a/SOURCE_INVENTORY.txt").read_text(), Path("a/README.md").read_text()
    assert all(words in inventory for words in ('optimizer.safetensors": optimiser state', 'link": a link'))
    assert (yaml.safe_load(card.split("---")[1])["pretty_name"], "| Context limit | 512 |" in card) == (
        "o",
        True,
    )


def test_standard_tools_check_and_unpack_it(run, command):
    if not all(map(shutil.which, ("sha256sum", "tar", "zstd"))):
        pytest.skip("sha256sum, tar or zstd is not installed")
    command("archive", "create", run, "a", "--optimiser")
    script = Path("a/README.md").read_text().split("```")[1]
    subprocess.run(["sh", "-ec", script], cwd="a", check=True, capture_output=True)
    assert files("a/o") == {
        name: content for name, content in files(run).items() if not name.endswith(("link", ".lock"))
    }


def test_the_same_files_give_the_same_bytes_and_whole_checkpoints_resume(run, command):
    command("archive", "create", run, "a", "--optimiser")
    shutil.copytree(run, "copy/o", symlinks=True, copy_function=shutil.copyfile)
    command("archive", "create", "copy/o", "b", "--optimiser")
    assert files("a") == files("b")
    command("archive", "restore", "a", "back")
    assert (
        "Resuming from checkpoint-2"
        in command("train", "c.toml", "out=back/o", "train.steps=3", "--resume")[2]
    )


def test_a_study_is_one_archive(run, command):
    for name in ("a-s1", "b-s1"):
        shutil.copytree(run, f"study/runs/{name}", symlinks=True)
    Path("study/study.json").write_text("{}")
    assert (command("archive", "create", "study", "a")[0], command("archive", "restore", "a", "back")[0]) == (
        0,
        0,
    )
    assert (
        len(json.loads(command("diagnose", "back/study", "--json")[1])),
        list(Path("back").rglob("*.safetensors")),
    ) == (2, [])
    assert "| b-s1 |" in Path("a/README.md").read_text()


def test_verify_names_each_missing_or_damaged_file_and_restore_then_writes_nothing(run, command):
    command("archive", "create", run, "a")
    assert command("archive", "verify", "a")[0] == 0
    Path("a/evaluations.tar.zst").unlink()
    Path("a/rollouts.tar.zst").write_bytes(Path("a/rollouts.tar.zst").read_bytes()[:-200])
    Path("a/README.md").write_text("edited")
    status, out, _ = command("archive", "verify", "a")
    named = (
        "evaluations.tar.zst is missing",
        "rollouts.tar.zst is damaged",
        "README.md is damaged",
        "batch-000001.parquet",
    )
    assert (status, [words in out for words in named], "training" in out) == (1, [True] * 4, False)
    assert (command("archive", "restore", "a", "back")[0], Path("back").exists()) == (1, False)


def forged(listed, name, kind=tarfile.REGTYPE, content=b"x", pax=None):
    """An archive whose sums are right."""
    info, packed = tarfile.TarInfo(name), io.BytesIO()
    info.type, info.linkname, info.size, info.pax_headers = kind, "../../escaped", len(content), pax or {}
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.addfile(info, io.BytesIO(content))
    inventory = Inventory(
        listed.partition("/")[0], {"x.tar.zst": [Member(listed, 1, hashlib.sha256(b"x").hexdigest())]}
    )
    texts = {
        "x.tar.zst": zstandard.compress(packed.getvalue()),
        "README.md": b"",
        "SOURCE_INVENTORY.txt": "\n".join(inventory.lines([])).encode(),
    }
    texts["SHA256SUMS"] = "".join(
        f"{hashlib.sha256(data).hexdigest()}  {file}\n" for file, data in texts.items()
    ).encode()
    Path("a").mkdir()
    for file, data in texts.items():
        Path("a", file).write_bytes(data)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("o/x", "o/x"), None),
        (("o/../../escaped", "o/../../escaped"), "outside the folder"),
        (("../escaped", "../escaped"), "outside the folder"),
        (("/escaped", "/escaped"), "outside the folder"),
        (("o/x", "../escaped"), "not in the inventory"),
        (("o/x", "o/x", tarfile.SYMTYPE), "no plain file"),
        (("o/x", "o/x", tarfile.LNKTYPE), "no plain file"),
        (("o/x", "o/x", tarfile.REGTYPE, bytes(5_000_000)), "beyond or short of its inventory"),
        (("o/x", "o/x", tarfile.REGTYPE, b"x", {"comment": "y" * 5_000_000}), "expands beyond"),
        (("o/x", "o/x", tarfile.REGTYPE, b"y"), "o/x, in x.tar.zst, is damaged"),
    ],
    ids=range(10),
)
def test_an_archive_that_does_not_keep_to_its_inventory_is_refused(command, arguments, words):
    forged(*arguments)
    status, _, err = command("archive", "restore", "a", "deep/back")
    assert (status, files("deep")) == ((1, {}) if words else (0, {"back/o/x": b"x"}))
    assert (words or "") in err


@pytest.mark.parametrize("place", ["a file", "a transcript", "the environment"])
def test_a_key_stops_it_and_the_file_is_named(configure, command, monkeypatch, place):
    secret = "0123456789abcdef0123" if place == "the environment" else KEY
    monkeypatch.setenv("SOME_TOKEN", "0123456789abcdef0123")
    run = train(
        configure("eval.problems=0"),
        data=[row | {"note": f"key\n{secret}" * (place == "a transcript")} for row in ROWS],
    )
    (run.folder / "logs/x").write_bytes(bytes((1 << 22) - 9) + secret.encode() * (place != "a transcript"))
    status, _, err = command("archive", "create", run.folder, "a")
    culprit = "batch-000000.parquet" if place == "a transcript" else "logs/x"
    assert (status, culprit in err, secret in err, list(Path().glob("*a*.*partial")), Path("a").exists()) == (
        1,
        True,
        False,
        [],
        False,
    )
    mend = ["--leave-out", "logs/x"] if place == "the environment" else ["--allow-key-like"]
    assert command("archive", "create", run.folder, "a", *mend)[0] == 0


def test_a_key_in_the_users_code_is_not_copied(command):
    Path("r.py").write_text(
        Path("r.py").read_text() + f"SOME = '{KEY}'\n# task-force-of-many-many-words-2, risk-{'a1' * 20}\n"
    )
    assert "seems to hold an API key" in command("train", "c.toml")[2]
    (copy,) = Path("o/inputs").rglob("r.py")
    assert copy.read_text() == Path("r.py").read_text().replace(KEY, "[hidden]")


def test_a_live_run_a_used_folder_and_one_inside_the_run_are_refused(run, command):
    with locked(run):
        assert "still being written" in command("archive", "create", run, "a")[2]
    assert [command("archive", "create", run, place)[0] for place in (".", "o/a", "c.toml")] == [2, 2, 2]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_archive_leaves_nothing_that_looks_complete(run, command, number):
    assert sabotaged(
        "groupwise.archive.creating - _write_part 3", number, "archive", "create", run, "a"
    ).returncode
    assert (Path("a").exists(), list(Path().rglob("SHA256SUMS")), Path(".a.partial").exists()) == (
        False,
        [],
        number == signal.SIGKILL,
    )
    assert (command("archive", "create", run, "a")[0], Path(".a.partial").exists()) == (0, False)

"""Each Triton kernel compiles for each kind of card, at real models' shapes. No GPU is needed."""

import json
import re
from pathlib import Path

import pytest

from tests import forks

pytest.importorskip("triton")

# The most that a program may ask for, from the CUDA programming guide.
SHARED_KILOBYTES = {80: 163, 89: 99, 90: 227, 100: 227}


@pytest.mark.parametrize(
    ("card", "dtype"), [*((card, "bfloat16") for card in SHARED_KILOBYTES), (89, "float32")]
)
def test_every_kernel_fits_and_an_exact_run_decodes_with_the_code_that_it_trains_with(card, dtype):
    root, ended = Path(__file__).parents[2], forks.run("tests.model.compiling", [card, dtype])
    assert ended.returncode == 0, ended.output[-3000:]
    rows = [json.loads(line) for line in ended.output.splitlines() if line.startswith("{")]

    sources = "".join(path.read_text() for path in root.glob("src/groupwise/model/kernels/cuda/*.py"))
    assert {row["kernel"] for row in rows} == set(re.findall(r"\blaunch\(\s*(\w+),", sources))
    assert [row for row in rows if row["shared_bytes"] > 1024 * SHARED_KILOBYTES[card]] == []
    assert [row for row in rows if row["spilled_bytes"] > 256 or row["atomics"]] == []

    def variants(kernel, use, field):
        return {str(row[field]) for row in rows if (row["kernel"], row["use"]) == (kernel, use)}

    for kernel in "attend", "_normalise", "_draw", "_convolve", "_fill_gates", "_scan_level", "_choose":
        assert variants(kernel, "decoding", "binary") == variants(kernel, "training", "binary") != set()
    # The product's tiles follow the rows, but its instructions must not.
    [units] = {
        units
        for kernel in ("_multiply", "_multiply_groups")
        for use in ("decoding", "training")
        for units in variants(kernel, use, "tensor_cores")
    }
    assert (units == "[]") == (dtype == "float32")
    assert all(
        row["prefetches"] for row in rows if row["kernel"] in ("_multiply", "_multiply_groups", "attend")
    )

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, rel_entr

from groupwise.fidelity.comparison import window_interval
from groupwise.fidelity.gates import GATES
from groupwise.objective.surrogates import SURROGATES, Tokens

VOCABULARY, POSITIONS = 300, 240


def models(seed, *noises):
    """The log-probabilities of a reference, and of candidates so far from it."""
    generator = np.random.default_rng(seed)
    logits = generator.normal(size=(POSITIONS, VOCABULARY)) * generator.uniform(0.5, 6, (POSITIONS, 1))
    return [
        log_softmax(logits + noise * generator.normal(size=logits.shape), axis=1) for noise in (0, *noises)
    ]


def save(name, logprobs, top_k=20, dtype=np.float32, write=np.savez, meta=None, **arrays):
    """As someone else's script would."""
    ids, actual = np.argsort(-logprobs, axis=1)[:, :top_k], np.arange(len(logprobs)) % logprobs.shape[1]
    facts = {
        "model": name,
        "corpus": "c",
        "ctx": 60,
        "chunks": min(8, len(ids)),
        "topk": top_k,
        "first_scored": 30,
    }
    facts |= {"vocab": logprobs.shape[1], "scored_positions": len(ids)} | (meta or {})
    usual = {
        "top_ids": ids.astype(np.int32),
        "top_lps": np.take_along_axis(logprobs, ids, 1).astype(dtype),
        "tok_id": actual,
        "tok_lp": logprobs[np.arange(len(ids)), actual].astype(dtype),
    }
    write(f"{name}.npz", **usual | {"meta": json.dumps(facts)} | arrays)
    return f"{name}.npz"


@pytest.fixture
def compare(command):
    def run(*arguments):
        status, out, err = command("fidelity", "compare", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@pytest.mark.parametrize("seed", range(4))
def test_the_bound_rises_with_k_to_the_exact_kl_and_is_0_against_itself(compare, seed, dtype, tolerance):
    p, q = models(seed, 0.1 * 3**seed)
    exact, before = rel_entr(np.exp(p), np.exp(q)).sum(1), 0
    for top_k in (1, 3, 30, VOCABULARY):
        files = [
            save(name, values, top_k, dtype, meta={"chunks": POSITIONS})
            for name, values in (("p", p), ("q", q), ("p2", p))
        ]
        bound, own = (np.array(report["window_kld"]) for report in compare(*files)["candidates"])
        assert (before - tolerance <= bound).all()
        assert (bound <= exact + tolerance).all()
        assert not own.any()
        before = bound
    assert bound == pytest.approx(exact, abs=tolerance)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_every_field_is_that_of_a_plain_loop_on_the_common_partition(compare, write):
    p, *candidates = models(0, 0.2, 1.0)
    result = compare(
        *(save(name, values, write=write) for name, values in zip("pab", [p, *candidates], strict=True))
    )
    common = [
        list(set.intersection(*(set(np.argsort(-values[row])[:20]) for values in (p, *candidates))))
        for row in range(POSITIONS)
    ]
    actual = np.arange(POSITIONS), np.arange(POSITIONS)
    for q, report in zip(candidates, result["candidates"], strict=True):
        parts = [[np.exp(values[row, ids]) for values in (p, q)] for row, ids in enumerate(common)]
        kld = np.array([rel_entr([*a, 1 - a.sum()], [*b, 1 - b.sum()]).sum() for a, b in parts])
        masses = [a.sum() for a, _ in parts]
        expected = {
            "mean_kld_lb": kld.mean(),
            "window_kld": kld.reshape(8, 30).mean(1).tolist(),
            "median_kld": np.median(kld),
            "p95_kld": np.percentile(kld, 95),
            "max_kld": kld.max(),
            "top1_agree_pct": 100 * (p.argmax(1) == q.argmax(1)).mean(),
            "quant_ppl": np.exp(-q[actual].mean()),
            "mean_abs_dlogprob_actual": np.abs(p - q)[actual].mean(),
            "common_mass_p1": np.percentile(masses, 1),
            "stored_mass_max": np.sort(np.exp(p))[:, -20:].sum(1).max(),
        }
        for key, value in expected.items():
            assert report[key] == pytest.approx(value, rel=1e-4), key
        assert (
            30 * report["worst_positions"][0]["window"] + report["worst_positions"][0]["position"] - 30
            == kld.argmax()
        )
    (pair,) = result["pairs"]
    assert (
        pair["mean_kld_difference_ci95"][0]
        < pair["mean_kld_difference"]
        < pair["mean_kld_difference_ci95"][1]
        < 0
    )
    assert pair["closer"] == "a.npz"


def test_the_gated_shares_are_those_of_the_surrogates_that_train(compare):
    p, q = models(1, 0.7)
    shares = compare(save("p", p, VOCABULARY), save("q", q, VOCABULARY))["candidates"][0]["gated_fraction"]
    logp, logq = torch.tensor(p).flatten(), torch.tensor(q).flatten()
    for name in GATES:
        for sign, advantage in (("positive", 1), ("negative", -1)):
            weights = SURROGATES[name]().weight(
                Tokens(logp, logq, torch.full_like(logp, advantage), None, None)
            )
            expected = float(logq.exp()[weights == 0].sum() / POSITIONS)
            assert shares[name][sign] == pytest.approx(expected, abs=1e-5)
            assert expected > 1e-3


def test_a_known_case_is_labelled_a_bound_with_its_mass(command):
    files = [save(name, np.log([row]), 2) for name, row in (("p", [0.5, 0.3, 0.2]), ("q", [0.6, 0.35, 0.05]))]
    out = command("fidelity", "compare", *files)[1]
    assert all(words in out for words in (" 0.14 ", "lower bound", "80.00%"))


def test_repeated_ids_and_impossible_values_are_mended_and_counted(compare):
    p, q = (
        np.log([[0.5, 0.3, 0.1, 0.1], [1, 1e-9, 1e-9, 1e-9]]),
        np.log([[0.6, 0.35, 0.03, 0.02], [1, 1e-9, 1e-9, 1e-9]]),
    )
    ids, logprobs = (
        np.array([[0, 0, 1, 2], [0, 1, 2, 3]]),
        np.array([[q[0, 0], q[0, 0], q[0, 1], -9999], [1e-6, -9, -9, np.nan]]),
    )
    dumps = (
        save("p", p, 4),
        save("q", q, 4, top_ids=ids, top_lps=np.asfortranarray(logprobs), tok_lp=np.array([-1, -9999.0])),
    )
    (report,) = compare(*dumps)["candidates"]
    assert report["window_kld"] == pytest.approx([0.140, 0], abs=5e-4)
    counted = ("unmeasured_entries", "logprobs_above_0", "negative_kld_positions", "unmeasured_actual_tokens")
    assert ([report[key] for key in counted], report["quant_ppl"]) == ([2, 1, 1, 1], pytest.approx(np.e))


@pytest.mark.parametrize("named", [True, False])
def test_repeats_are_grouped_and_the_references_are_the_noise_floor(compare, named):
    names = ["lp-ref", "lp-ref-repeat", "lp-int4", "lp-int4-r2", "lp-int8"]
    dumps = zip(names, models(0, 0.01, 0.5, 0.5, 0.1), strict=True)
    result = compare(
        *(
            save(name, values, meta={"model": name[:7].rstrip("-") if named else "served"})
            for name, values in dumps
        )
    )
    means = [report["mean_kld_lb"] for report in result["candidates"]]
    assert [group["spread"] for group in result["repeats"]] == [None, abs(means[1] - means[2]), None]
    assert result["noise_floor"] == means[0]


@pytest.mark.parametrize(
    "names", [["ref", "fp8", "int4"], ["hqq", "x-b4", "x-b8"], ["bf16/lp", "int4/lp", "int8/lp"]]
)
@pytest.mark.parametrize("meta", [{}, {"engine": "vllm"}])
def test_one_served_name_does_not_make_repeats(compare, names, meta):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
    result = compare(
        *(
            save(name, values, meta=meta | {"model": "served"})
            for name, values in zip(names, models(0, 0.1, 0.5), strict=True)
        )
    )
    assert (result["noise_floor"], len(result["repeats"])) == (None, 2)


def test_coarse_rounding_and_lost_rows_are_warned_of(compare):
    p, q = models(0, 0.1)
    q = torch.tensor(q).bfloat16().double().numpy()
    q[:7] = np.nan
    first, second = compare(save("p", p), save("q", q))["warnings"]
    assert ("q.npz" in first, "At 7 positions" in second) == (True, True)


class Bomb:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"top_k": 10}, "topk is 10 against 20"),
        ({"meta": {"ctx": 64}}, "ctx is 64 against 60"),
        ({"tok_id": np.minimum(np.arange(POSITIONS), 16)}, "tokens differ, from scored position 17"),
        ({"tok_lp": np.array([Bomb()])}, "never unpickles"),
        ({"top_lps": np.zeros((3, 20))}, "meta implies (240, 20)"),
        ({"top_ids": np.full((POSITIONS, 20), 300)}, "beyond its vocabulary"),
        ({"top_lps": np.full((POSITIONS, 20), np.nan)}, "no measured token"),
        ({"top_lps": np.full((POSITIONS, 20), 3.0)}, "holds no log-probabilities"),
        ({"meta": {"vocab": None}}, 'no count "vocab"'),
        ({"meta": {"format_version": 99}}, "Upgrade"),
        ({"write": lambda name, **_: Path(name).write_text("text")}, "no dump"),
        ({"write": lambda *_, **__: None}, "No such file"),
    ],
)
def test_what_cannot_be_compared_is_refused_by_name(command, changes, words):
    p, q = models(0, 0.1)
    status, _, err = command("fidelity", "compare", save("p", p), save("q", q, **changes))
    assert (status, words in err, "q.npz" in err or "dumps" in err, Path("unpickled").exists()) == (
        2,
        True,
        True,
        False,
    ), err


def test_damage_anywhere_is_a_message_and_never_a_crash(command):
    p, q = models(0, 0.1)
    reference, whole, generator = (
        save("p", p, 2),
        Path(save("q", q, 2, write=np.savez_compressed)).read_bytes(),
        np.random.default_rng(0),
    )
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[generator.integers(-400, 400)] = generator.integers(256)
        Path("q.npz").write_bytes(damaged)
        assert command("fidelity", "compare", reference, "q.npz")[0] in (0, 2)


def test_it_writes_its_page_without_torch():
    p, q = models(0, 0.1)
    pieces = json.dumps(dict.fromkeys(map(str, range(VOCABULARY)), "<script>"))
    arguments = ["fidelity", "compare", save("p", p, pieces=pieces), save("q", q), "--out", "o"]
    code = (
        f"import sys; from groupwise.cli import run; assert not run({arguments}); assert 'torch' not in "
        "sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    page = Path("o/report.html").read_text()
    assert ("&lt;script&gt;" in page, "<script>" in page, Path("o/fidelity.json").exists()) == (
        True,
        False,
        True,
    )


def test_a_real_report_has_our_fields_and_our_intervals(compare, shared):
    real = json.loads((shared / "formats/kld-report.json").read_text())
    p, q = models(0, 0.1)
    assert real.keys() <= compare(save("p", p), save("q", q))["candidates"][0].keys()
    assert window_interval(np.array(real["window_kld"])) == pytest.approx(real["mean_kld_lb_ci95"], rel=0.005)
    assert window_interval(100 * np.array(real["window_top1"])) == pytest.approx(real["top1_ci95"], abs=0.01)

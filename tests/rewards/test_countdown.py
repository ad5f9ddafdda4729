import builtins
import random
from fractions import Fraction

import pytest

from groupwise import countdown_reward


def score(answer, nums, target):
    return countdown_reward([f"<answer>{answer}</answer>"], nums=[nums], target=[target])[0]


@pytest.mark.parametrize(
    "answer",
    [
        "8/(3-8/3)",
        "8 / (3 - 8/3) = 24",
        "24 = 8/(3-8/3)",
        "8 \u00f7 (3 \u2212 8 \u00f7 3)",
        r"$\frac{8}{3-\frac{8}{3}}$",
        r"\boxed{8 \div \left[3 - \dfrac83\right] = 24}",
    ],
)
def test_right_in_ascii_unicode_and_latex(answer):
    assert score(answer, [3, 3, 8, 8], 24) == 1


@pytest.mark.parametrize(
    "answer", [r"2 \times (3 + 4)", "2(3+4)", "**2 x (3 + 4)**", "(3+4)\u00b72 = 7*2 = 14"]
)
def test_multiplication_as_people_write_it(answer):
    assert score(answer, [2, 3, 4], 14) == 1


@pytest.mark.parametrize(
    ("answer", "nums", "target"),
    [
        ("4+9", [4, 4, 9], 13),
        ("4+4+9-4", [4, 4, 9], 13),
        ("2**3+5", [2, 3, 5], 13),
        ("2**3+5", [23, 5], 28),
        ("2\u00b3+5", [23, 5], 28),
        ("17//5+4", [17, 5, 4], 7),
        ("2.5*4", [2, 5, 4], 10),
        ("29/4", [29, 4], 7),
        ("3!+1", [3, 1], 7),
        ("1 2+3", [1, 2, 3], 15),
        ("4/(2-2)", [4, 2, 2], 4),
        ("13", [4, 4, 9], 13),
        ("4+4+9 = 13", [4, 4, 9], 13),
        ("4/4*9 = 8", [4, 4, 9], 9),
        ("2+3 or 2*3", [2, 3], 6),
        ("2+3</answer><answer>2*3", [2, 3], 6),
        ("(" * 900 + "2*3" + ")" * 900, [2, 3], 6),
        ("__import__('os').getpid()", [1], 1),
    ],
)
def test_wrong_and_nothing_is_passed_to_eval(answer, nums, target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "eval", None)
        result = score(answer, nums, target)
    assert result == 0


def test_verls_layout_is_read():
    truth = {"ground_truth": {"numbers": [2, 3], "target": 6}}
    assert countdown_reward(
        ["</think><answer>2*3</answer>", "<answer>2+3</answer>"], reward_model=[truth] * 2
    ) == [1, 0]


def test_random_expressions_have_the_value_that_python_gives_them():
    generator, checked = random.Random(0), 0
    for _ in range(1500):
        nums = [generator.randrange(1, 12) for _ in range(4)]
        shape = generator.choice(["{}%s{}%s{}%s{}", "({}%s{})%s{}%s{}", "{}%s({}%s({}%s{}))"]) % tuple(
            generator.choices("+-*/", k=3)
        )
        try:
            value = eval(shape.format(*(f"F({number})" for number in nums)), {"F": Fraction})
        except ZeroDivisionError:
            value = Fraction(1, 2)
        target = abs(round(value))
        assert score(shape.format(*nums), sorted(nums), target) == (value == target)
        checked += value == target
    assert checked > 300

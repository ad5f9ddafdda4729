import math

import pytest

from groupwise import confidence_reward, format_reward, length_reward
from groupwise.rewards.confidence import calibration


@pytest.mark.parametrize(
    ("reply", "plain", "after_think"),
    [
        ("<think>a</think>\n<answer>1</answer><|im_end|>", 1, 0),
        ("a</think><answer>1</answer>", 0, 1),
        ("<think>a</think><answer>1</answer> and more", 0, 0),
        ("<think>a</think><answer>1</answer><answer>2</answer>", 0, 0),
        ("<think> </think><answer>1</answer>", 0, 0),
        ("<answer>1</answer><think>a</think>", 0, 0),
    ],
)
def test_format_wants_each_tag_once_and_knows_what_the_prompt_opened(reply, plain, after_think):
    prompts = ["q", [{"role": "user", "content": "q <think>\n"}]]
    assert format_reward([reply] * 2, prompts=prompts) == [plain, after_think]


def test_format_takes_other_tags_or_a_pattern_that_cannot_hang():
    assert format_reward(["<a>x</a>", "x"], tags=["a"]) == [1, 0]
    assert format_reward(["so\n#### 3", "#### x"], pattern=r"^so.#### \d+$") == [1, 0]
    assert format_reward(["a</think>b"], pattern="^<think>.*</think>", in_reasoning=[True]) == [1]
    assert format_reward(["a" * 5000 + "!"], pattern=r"^(a|aa)+$") == [0]


def test_length_is_trls_soft_penalty():
    from trl.rewards import get_soft_overlong_punishment

    ids = [[0] * count for count in range(0, 130, 7)]
    assert length_reward(ids, max_tokens=100) == pytest.approx(get_soft_overlong_punishment(100, 20)(ids))


@pytest.mark.parametrize(
    ("reply", "brier", "log"),
    [
        ("<answer>4</answer><confidence>0.8</confidence>", 1 - 0.04, 1 + math.log(0.8) / math.log(1000)),
        ("Answer: 5\n**Confidence:** 80%", -0.64, math.log(0.2) / math.log(1000)),
        ("Answer: 5, confidence: 1", -1, -1),
        ("Confidence: 80% (fairly sure)\nAnswer: 5", -0.64, math.log(0.2) / math.log(1000)),
        ("Answer: 4", -1, -1),
        ("Answer: 4\nConfidence: 1.5", -1, -1),
        ("Answer: 4\nConfidence: 0.1\nConfidence: 0.9", -1, -1),
        ("<think>Confidence: 0.9</think>Answer: 4", -1, -1),
    ],
)
def test_confidence_pays_by_its_rule_and_silence_gets_the_floor(reply, brier, log):
    paid = [confidence_reward([reply], answer=["4"], rule=rule)[0] for rule in ("brier", "log")]
    assert paid == pytest.approx([brier, log])


@pytest.mark.parametrize("rule", ["brier", "log"])
def test_the_true_chance_is_the_best_confidence_to_state(rule):
    def expected(stated):
        replies = [f"Answer: {answer}\nConfidence: {stated}%" for answer in (4, 5)]
        right, wrong = confidence_reward(replies, answer=[4, 4], rule=rule)
        return 0.3 * right + 0.7 * wrong

    assert max(range(0, 101, 5), key=expected) == 30


def test_calibration():
    figures = calibration([(0.9, True), (0.9, False), (0.2, False), (1.0, True), (None, True)])
    assert list(figures.values()) == pytest.approx([(0.01 + 0.81 + 0.04) / 4, (0.8 + 0.2) / 4, 0.8])

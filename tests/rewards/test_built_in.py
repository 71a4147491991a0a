from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from sapwood import rewards


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|>assistant<|channel|>final<|message|>"),
    ],
)
def test_the_maths_reward_grades_the_answer_and_not_the_thought(opening, closing):
    said = [rf"{opening}\boxed{{41}}{closing}It is 42.", rf"{opening}\boxed{{42}}{closing}It is 41."]
    said += [rf"{opening}\boxed{{42}}, but", rf"\boxed{{41}}{closing}It is 42."]
    assert rewards.Math()(said, answer=["42"] * 4) == [1, 0, 0, 1]


def test_the_maths_reward_takes_any_type_of_answer():
    right = [(1e-5, "0.00001"), (1e21, "10^{21}"), (42.0, "42"), (0, "0"), (np.int64(7), "7"), (Decimal("2.50"), "2.5")]
    right += [(Fraction(1, 2), "0.5"), (["3", 4], "4"), (np.array([5]), "5"), ({"ground_truth": "6"}, "6")]
    answers = [answer for answer, _ in right]
    assert rewards.Math()([rf"\boxed{{{text}}}" for _, text in right], answer=answers) == [1] * len(right)
    assert rewards.Math()([r"\boxed{9}"] * len(right), answer=answers) == [0] * len(right)
    assert rewards.Math()(["1"] * 3, answer=[None, float("nan"), []]) == [None] * 3


@pytest.mark.parametrize(("answer", "plain"), [(r"\$36", "36"), (r"\$18.90", "18.9"), (r"\$32,\!348", "32348")])
def test_the_maths_reward_reads_money(answer, plain):
    said = [rf"\boxed{{{text}}}" for text in (plain, answer, "32")]
    assert rewards.Math()(said, answer=[answer] * 3) == [1, 1, 0]


def test_the_maths_reward_works_off_the_main_thread():
    with ThreadPoolExecutor(2) as pool:
        graded = pool.map(lambda n: rewards.Math()([r"\boxed{1/2}", "é", "1"], answer=[n, 1, None]), [0.5, 2])
    assert list(graded) == [[1, 0, None], [0, 0, None]]


def test_an_answer_is_the_same_however_it_was_saved():
    answers = ["cafe\u0301", 18.0, 18.0, [1.5, 2.0], 1.5, float("nan")]
    assert rewards.Exact()(["caf\u00e9", "18", "18.0", "2", "1", "nan"], answer=answers) == [1, 1, 1, 1, 0, None]

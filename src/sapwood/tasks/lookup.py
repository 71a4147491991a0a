"""The data of the recipes `lookup` and `quiz`: find a name's value in a short list."""

import random
import re
from typing import Any

from sapwood.chat.messages import Messages

NAMES = ("Lucy", "Ben", "Omar", "Ida", "Raj", "Mia", "Tom", "Zoe", "Kai", "Eva")
HELD_OUT, TRAINING, QUIZ_QUESTIONS = 300, 4000, 3


def _questions() -> list[dict[str, Any]]:
    generator = random.Random(0)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < HELD_OUT + TRAINING:
        values = {name: str(generator.randint(10, 99)) for name in generator.sample(NAMES, 5)}
        asked = generator.sample(list(values), QUIZ_QUESTIONS)
        table = ", ".join(f"{name}={value}" for name, value in values.items())
        rows[table] = {
            "prompt": [{"role": "user", "content": f"{table}. What is {asked[0]}?"}],
            "answer": values[asked[0]],
            "names": asked,
            "answers": [values[name] for name in asked],
        }
    return list(rows.values())


def training() -> list[dict[str, Any]]:
    return _questions()[HELD_OUT:]


def held_out() -> list[dict[str, Any]]:
    return _questions()[:HELD_OUT]


def quizmaster(messages: Messages, names: list[str], answers: list[str]) -> str | None:
    """Moves on to the next name after a right answer, and asks again after a wrong one."""
    right = _right_answers(messages, answers)
    if right == len(names):
        return None
    verdict = "Right" if right > _right_answers(messages[:-1], answers) else "Wrong"
    return f"{verdict}. What is {names[right]}?"


def quiz_score(completions: list[Messages], answers: list[list[str]]) -> list[float]:
    return [_right_answers(messages, row) / len(row) for messages, row in zip(completions, answers, strict=True)]


def _right_answers(messages: Messages, answers: list[str]) -> int:
    right = 0
    for message in messages:
        if message["role"] == "assistant" and right < len(answers):
            is_right = re.match(rf"\s*{answers[right]}(?!\d)", message["content"]) is not None
            right += is_right
    return right

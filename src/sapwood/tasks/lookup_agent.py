"""The agent of the recipe `agent`. It knows nothing of sapwood, and runs against vLLM's server too."""

import re
from typing import Any

from openai import OpenAI

# Making a client takes a while, so all episodes share this one's connections.
_CLIENT = OpenAI(api_key="given with each episode")


def note_taker(
    base_url: str, api_key: str, prompt: list[dict[str, str]], names: list[str], answers: list[str]
) -> float:
    """Looks up each name in a list. It keeps no earlier turn, only a note of its last finding."""
    client = _CLIENT.with_options(base_url=base_url, api_key=api_key)
    table = prompt[0]["content"].partition(". ")[0]
    notes, right = "", 0
    for name, answer in zip(names, answers, strict=True):
        messages: list[Any] = [
            {"role": "user", "content": f"{table}. {notes}What is {name}?"},
            {"role": "assistant", "content": "The answer is "},
        ]
        completion = client.chat.completions.create(
            model="policy",
            messages=messages,
            extra_body={"continue_final_message": True, "add_generation_prompt": False},
        )
        number = re.search(r"\d+", completion.choices[0].message.content or "")
        found = number[0] if number else "unknown"
        right += found == answer
        notes = f"You said {name} is {found}. "
    return right / len(names)

"""The made-up conversation that shows what a chat template does. No template holds these words itself."""

from typing import Any

QUESTION = "When is high water at Zennor?"
REPLY = "At noon in Zennor"
THOUGHT = "The almanac will know"
ARGUMENT = "Port Zennor"
RESULT = "Noon by the almanac"
NAME = "find_high_water"

ASK: dict[str, Any] = {"role": "user", "content": QUESTION}
ANSWER: dict[str, Any] = {"role": "assistant", "content": REPLY}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": "Finds the time of high water.",
        "parameters": {
            "type": "object",
            "properties": {
                "days": {"type": "integer", "description": "How many days from now."},
                "port": {"type": "string", "description": "Where."},
            },
            "required": ["days", "port"],
        },
    },
}
CALL: dict[str, Any] = {"type": "function", "function": {"name": NAME, "arguments": {"days": 2, "port": ARGUMENT}}}
TOOL_ANSWER: dict[str, Any] = {"role": "tool", "name": NAME, "content": RESULT}


def calling(times: int = 1) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [CALL] * times}

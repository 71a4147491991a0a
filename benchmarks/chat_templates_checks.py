"""What is right for a chat template, from plain `apply_chat_template` and facts about each family. No sapwood here."""

import json
import os
import re

from jinja2 import TemplateError

EOS = "<EOS>"
#: How each family's turns end: (after an answer, after a call). The first match of the template's name counts.
ENDS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>",) * 2,
    "deepseek": ("<\uff5cend\u2581of\u2581sentence\uff5c>",) * 2,
    "gemma4_v[26]": ("<turn|>",) * 2,
    "gemma4|diffusion_gemma": ("<turn|>", "<|tool_response>"),
    "gemma": ("<end_of_turn>",) * 2,
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "idefics|smolvlm": ("<end_of_utterance>",) * 2,
    "inkling": ("<|content_model_end_sampling|>",) * 2,
    "laguna": ("</assistant>",) * 2,
    "llama": ("<|eot_id|>",) * 2,
    "olmo3_instruct.*training": ("<|im_end|>",) * 2,
    "llava|mistral|olmo": (EOS,) * 2,
    "muse": ("<|eot|>",) * 2,
    "phi3|phi4_mini": ("<|end|>",) * 2,
    "": ("<|im_end|>",) * 2,
}
THOUGHT_MARKS = {
    "gemma4|diffusion_gemma": ("<|channel>thought\n", "<channel|>"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "mistral": ("[THINK]", "[/THINK]"),
    "": ("<think>", "</think>"),
}

ANSWER, THOUGHT, RESULT, BESIDE = "It leaves at 7:40.", "The timetable will say.", "Next sailing 0740", "Let me look."
ARGUMENTS = {
    "berth": "007",
    "cars": 2,
    "note": 'Say "hi",\n  then {wait} in Tórshavn',
    "options": {"deck": "top"},
    "pets": False,
    "stops": ["Sandoy", "Nólsoy"],
    "weight": 1.5,
}
TYPES = {str: "string", int: "integer", dict: "object", bool: "boolean", list: "array", float: "number"}
SCHEMA = {name: {"type": TYPES[type(value)], "description": "Any."} for name, value in ARGUMENTS.items()}
SCHEMA["stops"]["items"] = {"type": "string"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Asks the ferry company.",
            "parameters": {"type": "object", "properties": SCHEMA, "required": []},
        },
    }
    for name in ("book_ferry", "list_ferries")
]
CALLS = [
    {"type": "function", "function": {"name": "book_ferry", "arguments": ARGUMENTS}},
    {"type": "function", "function": {"name": "list_ferries", "arguments": {}}},
]
SYSTEM = {"role": "system", "content": "You may use book_ferry and list_ferries."}
ASK = {"role": "user", "content": "When is the ferry?"}
AGAIN = {"role": "user", "content": "And the first one tomorrow?"}
ANSWERED = {"role": "tool", "name": "book_ferry", "content": RESULT}


def said(content="", **more):
    return {"role": "assistant", "content": content, **more}


CONVERSATIONS = {
    "an answer": ([ASK, said(ANSWER)], ()),
    "a later turn": ([ASK, said("At noon."), AGAIN, said(ANSWER)], ()),
    "a system message": ([SYSTEM, ASK, said(ANSWER)], ()),
    "a thought in `reasoning_content`": ([ASK, said(ANSWER, reasoning_content=THOUGHT)], ()),
    "a thought in the text": ([ASK, said(f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}")], ()),
    "a tool call": ([SYSTEM, ASK, said(tool_calls=CALLS[:1])], TOOLS),
    "text and two calls": ([SYSTEM, ASK, said(BESIDE, tool_calls=CALLS)], TOOLS),
    "an answer after a tool's result": (
        [SYSTEM, ASK, said(tool_calls=CALLS[:1], reasoning_content="I must book."), ANSWERED, said(ANSWER)],
        TOOLS,
    ),
}


class Wrong(Exception):
    pass


def require(holds, fault):
    if not holds:
        raise Wrong(fault)


class Plain:
    """A template as transformers applies it."""

    def __init__(self, name, tokenizer):
        self.name, self.tokenizer = name, tokenizer
        self.ends = next(ends for pattern, ends in ENDS.items() if re.match(pattern, name))
        self.opens, self.closes = next(marks for pattern, marks in THOUGHT_MARKS.items() if re.match(pattern, name))
        self.thinks = self.closes[:7] in tokenizer.chat_template

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(self, messages, tools=(), opened=False):
        """The empty text if the template refuses."""
        try:
            return self.tokenizer.apply_chat_template(
                list(map(self._shaped, messages)),
                tools=list(tools) or None,
                add_generation_prompt=opened,
                tokenize=False,
            )
        except (TemplateError, TypeError):
            return ""

    def _shaped(self, message):
        if re.match("idefics|smolvlm|llava", self.name):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if message["role"] == "tool":
            return message | {"tool_call_id": "call00001"}
        if "tool_calls" not in message:
            return message
        calls = [call | {"id": f"call0000{n}"} for n, call in enumerate(message["tool_calls"], 1)]
        for call in calls if re.match("deepseekv3(?!.*training)", self.name) else ():
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            call["function"] = call["function"] | {"arguments": arguments}
        return message | {"tool_calls": calls}

    def leaves_open(self, prompt):
        return prompt.rstrip().endswith(self.opens.rstrip())

    def can_write(self, messages, tools):
        """Whether it writes all of the conversation, with a prompt that lets the model think if the reply does."""
        whole, prompt = self.render(messages, tools), self.render(messages[:-1], tools, opened=True)
        if THOUGHT in str(messages[-1]) and prompt.rstrip().endswith(self.closes):
            return False
        asked = [part for message in messages[:-1] for part in parts(message) if part != "I must book."]
        reply = [part for part in parts(messages[-1]) if part != THOUGHT or not self.thinks]
        return all(part in prompt for part in asked) and all(
            part in whole.rpartition(ASK["content"])[2] for part in reply
        )


def parts(message):
    """Words that must be in the text of a message, however the template writes it."""
    content = message["content"]
    found = [THOUGHT, ANSWER] if THOUGHT in content else [content, message.get("reasoning_content")]
    for call in message.get("tool_calls", ()):
        found += [call["function"]["name"], *(["007", "Sandoy", "1.5", "top"] if call["function"]["arguments"] else [])]
    return [part for part in found if part]


def check_target(plain, before, reply, tools, prompt_ids, target_ids):
    prompt, whole = plain.render(before, tools, opened=True), plain.render([*before, reply], tools)
    target = plain.tokenizer.decode(target_ids)
    require(prompt_ids == plain.tokens(prompt), "the prompt is not the one that sampling gives")
    for message in before:
        lost = [part for part in parts(message) if part not in prompt and part != message.get("reasoning_content")]
        require(not lost, f"the prompt lacks {lost}")
    for part in parts(reply):
        require(part in target, f"{target!r} lacks {part!r}")
    require(all(target.count(text) <= 1 for text in (THOUGHT, ANSWER, BESIDE)), f"{target!r} repeats itself")
    end = plain.ends["tool_calls" in reply]
    ends = [token for token in plain.tokenizer.convert_ids_to_tokens(target_ids) if token in (*plain.ends, EOS)]
    require(ends == [end] and target.endswith(end), f"{target!r} does not end once, with {end}")

    body = target.removesuffix(end)
    if plain.thinks and not plain.name.startswith("gptoss"):
        seen = plain.opens * plain.leaves_open(prompt) + body
        opens, closes = seen.count(plain.opens), seen.count(plain.closes)
        require(opens == closes <= 1, f"{target!r} does not close its thought once")
        require(not (opens and prompt.rstrip().endswith(plain.closes)), f"{target!r} thinks a second time")
        require(THOUGHT not in seen.partition(plain.closes)[2], f"{target!r} has its thought outside the marks")
    rest = whole[len(prompt) :]
    # Given a thought in the text, some templates write an empty one before it. That is no standard to keep to.
    if whole.startswith(prompt) and all(part in rest for part in parts(reply)) and rest.count("</think>") < 2:
        require(rest.startswith(body), f"{target!r} is not the template's {rest!r}")
        tokens = plain.tokens(whole)
        if tokens[: len(prompt_ids)] == prompt_ids:
            count = len(target_ids) - 1
            require(tokens[len(prompt_ids) :][:count] == target_ids[:count], "its tokens are not the conversation's")
    else:  # all but the thought must still be the template's own text
        answer = body.rpartition(plain.closes)[2].strip()
        require(answer in whole.rpartition(before[-1]["content"])[2], f"{target!r} is not in {whole[-200:]!r}")
        require(not answer.startswith(prompt[-12:].strip()), f"{target!r} repeats the prompt's end")


def written_turn(plain, message):
    """What a model would sample to give this message, without any thought: (its start, the rest, its end token)."""
    prompt, whole = plain.render([SYSTEM, ASK], TOOLS, opened=True), plain.render([SYSTEM, ASK, message], TOOLS)
    common = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    if not whole.startswith(prompt) and re.search(r"<\|?$", common):  # they part inside a mark
        common = common[: common.rindex("<")]
    text, end = whole[len(common) :], plain.ends["tool_calls" in message]
    text = text.partition(end)[0]
    if plain.thinks and not plain.name.startswith("gptoss"):
        text = text.rpartition(plain.closes)[2]
    return plain.closes * plain.leaves_open(prompt), text, end


def sampled_turns(plain):
    """Each is a turn's text, the calls that it makes, and whether it has a malformed one."""
    start, call, end = written_turn(plain, said(tool_calls=CALLS[:1]))
    if "book_ferry" not in call:  # the template writes no calls, so the model is held to the commonest format
        call = f"<tool_call>{json.dumps(CALLS[0]['function'], ensure_ascii=False)}</tool_call>"
    _, answer, answer_end = written_turn(plain, said(ANSWER))
    turns = [
        (start + call + end, CALLS[:1], False),
        (start + answer + answer_end, [], False),
        (start + call[: call.index("Sandoy")], [], True),
        (start + call[: call.index("Sandoy")] + end, [], True),
    ]
    _, two, _ = written_turn(plain, said(BESIDE, tool_calls=CALLS))
    if "list_ferries" in two:
        turns.append((start + two + end, CALLS, False))
    prompt = plain.render([SYSTEM, ASK], TOOLS, opened=True)
    if not prompt.rstrip().endswith(plain.closes):
        thinking = plain.opens * (not plain.leaves_open(prompt)) + THOUGHT
        turns.append((thinking + call + plain.closes + answer + answer_end, [], False))
        turns.append((thinking + call, [], False))
        if not plain.name.startswith("llama"):  # whose calls are whole turns
            turns.append((thinking + plain.closes + call + end, CALLS[:1], False))
    return turns


def check_message(plain, text, message):
    content, thought = message["content"], message.get("reasoning_content", "")
    if THOUGHT in text and not plain.thinks:  # then it is text like any other
        require(THOUGHT in content, f"{text!r} is read as {message}")
        return
    expected = next((part for part in (ANSWER, BESIDE) if part in text), "")
    require(content.strip() == expected and (THOUGHT in text) == (THOUGHT in thought), f"{text!r} is read as {message}")


def check_shown_result(plain, prompt_ids, same_tokens=True):
    shown = plain.tokenizer.decode(prompt_ids)
    after = shown.rpartition(ASK["content"])[2]
    require(0 <= after.find("Sandoy") < after.find(RESULT), f"the call and its result are not in {after!r}")
    expected = plain.render([SYSTEM, ASK, said(tool_calls=CALLS[:1]), ANSWERED], TOOLS, opened=True)
    if "Sandoy" in expected:
        require(shown == expected, f"{after!r} is not {expected.rpartition(ASK['content'])[2]!r}")
        require(not same_tokens or prompt_ids == plain.tokens(expected), "its tokens are not the conversation's")

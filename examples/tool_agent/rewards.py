"""Each completion is the list of messages that followed the prompt."""


def correct(completions, answer, **kwargs):
    """A guess earns nothing, even a right one."""
    return [
        float(bool(_calls(messages)) and messages[-1]["content"].strip(" .\n") == str(right))
        for messages, right in zip(completions, answer, strict=True)
    ]


def thrift(completions, **kwargs):
    """One search shows how the lines read, and a second counts them. Each further one costs."""
    return [-max(0, len(_calls(messages)) - 2) for messages in completions]


def _calls(messages):
    return [call["function"] for message in messages for call in message.get("tool_calls", [])]

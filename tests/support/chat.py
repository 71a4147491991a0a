"""Made-up chat templates, each with one habit of real ones, and a tokenizer of bytes for them."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sapwood.chat.encoding import Encoder
from sapwood.config.schema import Data

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
TIDE = {"type": "function", "function": {"name": "tide", "description": "High tide.", "parameters": SCHEMA}}
ASK = {"role": "user", "content": "Tide?"}
TAGGED_CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"


def said(content="", **more):
    return {"role": "assistant", "content": content, **more}


def call(name="tide", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def template(content="{{ m.content }}", calls=TAGGED_CALL, end="<|close|>\n", opening="", tools=True):
    return (
        ("{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}" if tools else "")
        + "{% for m in messages %}<|open|>{{ m.role }}\n"
        + content
        + ("{% for call in m.tool_calls or [] %}" + calls + "{% endfor %}")
        + end
        + ("{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n" + opening + "{% endif %}")
    )


PLAIN = template()
#: Only the last turn keeps its thought.
THINKS = template(
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
#: The prompt opens a thought, and no written turn has one.
OPENS_THOUGHT = template("{{ m.content.split('</think>')[-1] }}", opening="<think>\n{{ '' }}")


def byte_tokenizer(chat_template=PLAIN, eos="<|close|>", special=()):
    """One token a byte, and a special one for each mark such as <|open|>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({*re.findall(r"<\|\w+\|>", chat_template), *special}))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, chat_template=chat_template)


def encoder_for(chat_template=PLAIN, tools=(), eos="<|close|>", special=(), **settings):
    return Encoder(byte_tokenizer(chat_template, eos, special), Data(**settings), tools=tools)

"""A tiny chat model, and a project that trains it."""

import copy
import functools
import json
import string
import textwrap
from concurrent.futures import Future
from contextlib import nullcontext

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

import sapwood as sw
from sapwood.cli import app
from tests.support.models import tiny_model

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
ROWS = [{"prompt": [{"role": "user", "content": f"say {n}"}], "answer": f"{n:03d}"} for n in range(24)]
CONFIG = """
model = "model"
steps = 3

[data]
train = "train.jsonl"
eval = "eval.jsonl"

[reward]
functions = ["rewards.py:letters"]

[sampling]
prompts = 2
n = 4
max_new_tokens = 4

[optim]
lr = 1e-2

[policy]
precision = "fp32"

[log]
ignore = ["cut-off"]
"""
REWARDS = """
def letters(completion_ids, **columns):
    return [sum(13 <= token < 39 for token in ids) / 4 for ids in completion_ids]
"""


@functools.cache
def tiny_tokenizer():
    """One token a character, and one for "ab"."""
    tokens = ["<unk>", "<s>", "</s>", *string.printable, "ab"]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def thinking_tokenizer():
    """Its template writes tool calls, and drops the thoughts that came before the user's last message."""
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
        "{% for message in messages %}<s>{{ message.role[0] }}:"
        "{% if message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
        "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "</s>\n{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
    )
    return tokenizer


def chat_model(seed=0):
    return tiny_model(seed=seed, vocab_size=len(tiny_tokenizer()), num_hidden_layers=1)


def save_chat_model(folder, seed=0):
    chat_model(seed).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_project(folder, rewards=""):
    """Returns the configuration file. `rewards` is more code for rewards.py."""
    save_chat_model(folder / "model")
    write_jsonl(folder / "train.jsonl", ROWS[:16])
    write_jsonl(folder / "eval.jsonl", ROWS[16:])
    (folder / "rewards.py").write_text(REWARDS + textwrap.dedent(rewards))
    (folder / "config.toml").write_text(CONFIG)
    return folder / "config.toml"


def letters(completion_ids):
    return [sum(13 <= token < 39 for token in ids) / 4 for ids in completion_ids]


def train(out, **settings):
    """`sw.train` on a fresh tiny model. Keys may be dotted."""
    defaults = {
        "model": chat_model(),
        "tokenizer": tiny_tokenizer(),
        "data.train": ROWS,
        "reward.functions": [letters],
        "steps": 2,
        "sampling.prompts": 2,
        "sampling.n": 4,
        "sampling.max_new_tokens": 4,
        "optim.lr": 1e-2,
        "policy.precision": "fp32",
        "checkpoint.every": 0,
    }
    if "epochs" in settings:
        del defaults["steps"]
    return sw.train(out=out, **defaults | settings)


def command(*arguments):
    """Runs the command line in this process. An exception that it does not turn into a message fails the test."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


class Scripted:
    """A sampler that says what `script(prompt text, sample's number)` gives: text, or token ids."""

    def __init__(self, script):
        self.script, self.prompts, self.weight_updates = script, [], 0

    def update_weights(self, learner):
        self.weight_updates += 1

    def sample(self, prompts, *, n, **settings):
        self.prompts += prompts
        rows = []
        for prompt in prompts:
            for number in range(n):
                said = self.script(tiny_tokenizer().decode(prompt), number)
                ids = tiny_tokenizer().encode(said, add_special_tokens=False) if isinstance(said, str) else said
                rows.append({"prompt": prompt, "response": ids, "truncated": ids[-1] != 2})
        return sw.Rollouts.from_rows(rows)


class Engine(Scripted):
    """A concurrent sampler that answers at once, until its `last_request`."""

    def __init__(self, last_request=None):
        super().__init__(lambda text, number: "z" * (number + 1))
        self.requests, self.last_request, self.closed = 0, last_request, 0

    def sample(self, prompts, **settings):
        rows = super().sample(prompts, **settings)
        return rows.with_columns(rollout_log_probs=[[-4.0] * length for length in rows.lengths])

    def submit(self, prompts, **settings):
        self.requests += 1
        future = Future()
        if self.last_request is not None and self.requests > self.last_request:
            future.set_exception(ConnectionError("the engine is gone"))
        else:
            future.set_result(self.sample(prompts, **settings))
        return future

    def collecting(self):
        return nullcontext()

    def close(self):
        self.closed += 1


def record_updates(monkeypatch):
    """The list into which each (batch, loss) given to `Learner.update` goes."""
    seen, update = [], sw.Learner.update

    def recording(self, batch, loss, **settings):
        seen.append((batch, loss))
        return update(self, batch, loss, **settings)

    monkeypatch.setattr(sw.Learner, "update", recording)
    return seen

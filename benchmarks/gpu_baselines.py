"""One token-mean PPO update as other trainers make it, with fp32 master weights, autocast and fused AdamW.

Each baseline takes rows that fit one pass together, and adds their gradient.
"""

from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby

import numpy as np
import torch
from gpu_workloads import whole_tree
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from sapwood.kernels.upload import upload
from sapwood.plan.segments import Segments

HEAD_CHUNK = 2048


def length(row):
    return len(row["prompt"]) + len(row["response"])


def ppo_sum(logits, ids, old_log_probs, advantages):
    ratio = (-functional.cross_entropy(logits.float(), ids, reduction="none") - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum()


@cache
def compiled_ppo_sum():
    return torch.compile(ppo_sum)


def targets(rows, device):
    """The ids, old log-probs and advantages of the response tokens, row after row."""
    advantages = [row["advantages"] for row in rows for _ in row["response"]]
    columns = ([x for row in rows for x in row[name]] for name in ("response", "old_log_probs"))
    return [upload(torch.tensor(column), device) for column in (*columns, advantages)]


@torch.compiler.disable
def _given_attention(module, query, key, value, attention_mask, *, scaling, **ignored):
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return module.config.attend(query, key, value, scaling)[None], None


AttentionInterface.register("given", _given_attention)


def row_by_row(lengths, query, key, value, scale):
    """Causal SDPA within each row, and equally long rows in one call: the work of a variable-length kernel."""
    runs = [(size, len(list(alike))) for size, alike in groupby(lengths)]
    parts = (x.split([size * count for size, count in runs]) for x in (query, key, value))
    outputs = []
    for (size, count), *inputs in zip(runs, *parts, strict=True):
        inputs = (x.unflatten(0, (count, size)).transpose(1, 2) for x in inputs)
        output = functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class GatheredKeys:
    """Each unbranched run of a tree attends to a copy of its ancestors' keys and its own, all in one varlen call."""

    def __init__(self, mask, device):
        segments = Segments(mask.depth)
        ends = segments.starts + segments.lengths
        seen = [np.flatnonzero(mask.end[:end] >= end) for end in ends]
        self.sizes = segments.lengths.tolist(), [len(keys) for keys in seen]
        self.places = upload(np.concatenate(seen), device)
        self.edges = [upload(np.cumsum([0, *sizes]).astype(np.int32), device) for sizes in self.sizes]

    def __call__(self, query, key, value, scale):
        key, value = (x.index_select(0, self.places) for x in (key, value))
        if query.is_cuda:
            settings = *self.edges, *map(max, self.sizes), 0.0, True, False
            return torch.ops.aten._flash_attention_forward(query, key, value, *settings, scale=scale)[0]
        outputs = []
        for run in zip(query.split(self.sizes[0]), key.split(self.sizes[1]), value.split(self.sizes[1]), strict=True):
            mask, by_head = causal_lower_right(*map(len, run[:2])), (x.transpose(0, 1)[None] for x in run)
            outputs.append(functional.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True))
        return torch.cat(outputs, 2)[0].transpose(0, 1)


def padded(model, rows, scored, autocast):
    """Padded rows through transformers as it is, with the responses' logits alone. They must be equally long."""
    (response,) = {len(row["response"]) for row in rows}
    sequences = [torch.tensor(row["prompt"] + row["response"][:-1]) for row in rows]
    ids, mask = (
        upload(pad_sequence(parts, batch_first=True, padding_side="left"), model.device)
        for parts in (sequences, [torch.ones_like(x) for x in sequences])
    )
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    model.config._attn_implementation = "sdpa"
    with autocast():
        logits = model(**inputs, logits_to_keep=response, use_cache=False).logits
    (ppo_sum(logits.flatten(0, 1), *targets(rows, model.device)) / scored).backward()


def packed(model, rows, scored, autocast):
    """Rows end to end, with torch's fastest attention for each."""
    lengths = [length(row) - 1 for row in rows]
    ids = np.concatenate([row["prompt"] + row["response"][:-1] for row in rows])
    positions = np.concatenate([np.arange(size) for size in lengths])
    sources = np.flatnonzero(positions >= np.repeat([len(row["prompt"]) - 1 for row in rows], lengths))
    _one_sequence(model, rows, (ids, positions, sources), partial(row_by_row, lengths), scored, autocast)


def gathered(model, rows, scored, autocast):
    """The rows' prefix tree, with gathered keys."""
    tree = whole_tree(rows)
    tokens = tree.ids, tree.depth, tree.sources[np.argsort(tree.scored)]
    _one_sequence(model, rows, tokens, GatheredKeys(tree.mask, model.device), scored, autocast)


def _one_sequence(model, rows, tokens, attend, scored, autocast):
    """The head takes each chunk's gradient at once: three products, none repeated."""
    ids, positions, sources = (upload(x, model.device) for x in tokens)
    model.config._attn_implementation, model.config.attend = "given", attend
    loss = compiled_ppo_sum() if ids.is_cuda else ppo_sum
    with autocast():
        hidden = model.model(ids[None], position_ids=positions[None], use_cache=False).last_hidden_state
        hidden = hidden[0].index_select(0, sources)
        states, gradients = hidden.detach(), []
        for chunk, *given in zip(*(x.split(HEAD_CHUNK) for x in (states, *targets(rows, model.device))), strict=True):
            logits = model.lm_head(chunk.requires_grad_())
            for x in (logits, *given):
                torch._dynamo.maybe_mark_dynamic(x, 0)
            (loss(logits, *given) / scored).backward()
            gradients.append(chunk.grad)
    hidden.backward(torch.cat(gradients))


@contextmanager
def prepared_layers(model, compiled, checkpointing):
    for layer in model.model.layers:
        forward = torch.compile(layer.forward, dynamic=True) if compiled else layer.forward
        layer.forward = partial(checkpoint, forward, use_reentrant=False) if checkpointing else forward
    try:
        yield
    finally:
        for layer in model.model.layers:
            del layer.forward


def _pass_size(baseline, rows):
    if baseline is padded:
        return len(rows) * max(map(length, rows))
    return whole_tree(rows).size if baseline is gathered else sum(map(length, rows))


def passes(baseline, rows, max_tokens):
    """Neighbours share their prompts, which only the tree gains by."""
    parts = [[]]
    for row in rows if baseline is gathered else sorted(rows, key=length):
        together = [*parts[-1], row]
        fits = not parts[-1] or _pass_size(baseline, together) <= max_tokens
        parts[-1:] = [together] if fits else [parts[-1], [row]]
    return parts


def update(baseline, model, optimizer, parts, autocast):
    """Of the rows that `passes` has cut into `parts`. Returns the gradient's norm."""
    scored = sum(len(row["response"]) for rows in parts for row in rows)
    for rows in parts:
        baseline(model, rows, scored, autocast)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)

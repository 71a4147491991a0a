"""One token-mean PPO update as it is usually written, with fp32 master weights, autocast and fused AdamW.

Each baseline takes rows that fit one pass together, and adds their gradient.
"""

from itertools import groupby

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

HEAD_CHUNK = 2048


def length(row):
    return len(row["prompt"]) + len(row["response"])


def ppo_sum(logits, ids, old_log_probs, advantages):
    ratio = (-functional.cross_entropy(logits.float(), ids, reduction="none") - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum()


def send(values, device):
    values = torch.as_tensor(values)
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def targets(rows, device):
    """The ids, old log-probs and advantages of the response tokens, row after row."""
    advantages = [row["advantages"] for row in rows for _ in row["response"]]
    columns = ([x for row in rows for x in row[name]] for name in ("response", "old_log_probs"))
    return [send(column, device) for column in (*columns, advantages)]


def padded(model, rows, scored, autocast):
    """Padded rows through SDPA, with the responses' logits alone. The workloads' responses are equally long."""
    (response,) = {len(row["response"]) for row in rows}
    sequences = [torch.tensor(row["prompt"] + row["response"][:-1]) for row in rows]
    ids, mask = (
        send(pad_sequence(parts, batch_first=True, padding_side="left"), model.device)
        for parts in (sequences, [torch.ones_like(x) for x in sequences])
    )
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    model.config._attn_implementation = "sdpa"
    with autocast():
        logits = model(**inputs, logits_to_keep=response, use_cache=False).logits
    (ppo_sum(logits.flatten(0, 1), *targets(rows, model.device)) / scored).backward()


def row_by_row(module, query, key, value, attention_mask, *, row_lengths, scaling, **ignored):
    """Causal SDPA within each row, and equally long rows in one call: the work of a variable-length kernel."""
    runs = [(size, len(list(alike))) for size, alike in groupby(row_lengths)]
    parts = (x.squeeze(0).transpose(0, 1).split([size * count for size, count in runs]) for x in (query, key, value))
    outputs = []
    for (size, count), *inputs in zip(runs, *parts, strict=True):
        inputs = (x.unflatten(0, (count, size)).transpose(1, 2) for x in inputs)
        output = functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=scaling, enable_gqa=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None], None


AttentionInterface.register("row_by_row", row_by_row)


def packed(model, rows, scored, autocast):
    """Rows end to end, and a head that takes each chunk's gradient at once: three products, none repeated."""
    lengths = [length(row) - 1 for row in rows]
    ids = [token for row in rows for token in row["prompt"] + row["response"][:-1]]
    positions = torch.cat([torch.arange(size) for size in lengths])
    predicts = torch.cat([torch.arange(n) >= len(row["prompt"]) - 1 for n, row in zip(lengths, rows, strict=True)])
    ids, positions, read = (send(x, model.device) for x in (ids, positions, predicts.nonzero()[:, 0]))
    model.config._attn_implementation = "row_by_row"
    with autocast():
        hidden = model.model(ids[None], position_ids=positions[None], use_cache=False, row_lengths=lengths)
        hidden = hidden.last_hidden_state[0].index_select(0, read)
        states, gradients = hidden.detach(), []
        for chunk, *given in zip(*(x.split(HEAD_CHUNK) for x in (states, *targets(rows, model.device))), strict=True):
            (ppo_sum(model.lm_head(chunk.requires_grad_()), *given) / scored).backward()
            gradients.append(chunk.grad)
    hidden.backward(torch.cat(gradients))


def update(baseline, model, optimizer, rows, max_tokens, autocast):
    """Returns the gradient's norm."""
    scored, passes = sum(len(row["response"]) for row in rows), [[]]
    for row in sorted(rows, key=length):
        together = [*passes[-1], row]
        size = len(together) * length(row) if baseline is padded else sum(map(length, together))
        passes[-1:] = [together] if size <= max_tokens or not passes[-1] else [passes[-1], [row]]
    for part in passes:
        baseline(model, part, scored, autocast)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)

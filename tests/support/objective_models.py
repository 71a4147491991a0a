"""A tiny policy in each layout, and random batches with every column that a loss can need."""

import functools

import numpy as np
import torch

import sapwood as sw
from sapwood.losses.aggregation import DIVISORS
from tests.support.models import random_rows, tiny_model

MODES = [{"aggregate": name, "norm_length": 7 if name.endswith("norm") else None} for name in DIVISORS]


@functools.cache
def policy(layout):
    loaded = sw.load_policy(tiny_model(), precision="fp32", layout=layout, value_head=True)
    torch.nn.init.normal_(loaded.value_head.weight, std=0.2, generator=torch.Generator().manual_seed(0))
    torch.nn.init.constant_(loaded.value_head.bias, -4.0)  # near the old values, so that the clip bites on some only
    return loaded


def learner_of(max_tokens=4096, layout="tree", **keywords):
    policy(layout).zero_grad()
    return sw.Learner(policy(layout), max_tokens=max_tokens, **keywords)


def near_policy(rows, rng, spread=0.3):
    """The rows with the other policies' log-probs near the model's, so that clips bite on some tokens only."""
    batch = sw.Rollouts.from_rows(rows)
    current = [row.double().numpy() for row in learner_of().score(batch).log_probs]
    names = "old_log_probs", "ref_log_probs", "rollout_log_probs"
    return batch.with_columns(**{name: [x + spread * rng.normal(size=len(x)) for x in current] for name in names})


def forest(seed, pairs=False):
    rng = np.random.default_rng(seed)
    rows = random_rows(seed, 10, 8)
    weighted = rng.random() < 0.5
    for row in rows:
        row |= {"expert": rng.random() < 0.4, "is_weights": rng.uniform(0.5, 2) if weighted else None}
    if pairs:
        rows = [row for row in rows if any(row["mask"])]
        rows = [row | {"group": i // 2, "episode": None, "chosen": i % 2} for i, row in enumerate(rows)]
        rows = rows[: len(rows) // 2 * 2]
    return near_policy([rows[i] for i in rng.permutation(len(rows))], rng)

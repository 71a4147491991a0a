"""Random rows in pages, and attention over them as it is defined. It needs only torch."""

import numpy as np
import torch

from sapwood.kernels.pages import PAGE, Pages, Spans


def random_pages(seed, key_heads, width, value_width, dtype, longest=150):
    """Rows of unlike lengths in shuffled pages, with NaN wherever no token is, and each row's keys and values."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    lengths = rng.integers(1, longest, size=rng.integers(1, 6)).tolist()
    sizes = [1 if rng.random() < 0.5 else int(rng.integers(1, length + 1)) for length in lengths]
    counts = [-(-length // PAGE) for length in lengths]
    tables = np.split(rng.permutation(sum(counts) + 3)[3:], np.cumsum(counts)[:-1])
    shapes = (key_heads, width, PAGE), (key_heads, PAGE, value_width)
    pages = Pages(*(torch.full((sum(counts) + 3, *shape), torch.nan, dtype=dtype) for shape in shapes))
    keys, values = (torch.randn(sum(lengths), key_heads, size).to(dtype) for size in (width, value_width))
    pages.write(keys, values, Spans.of(lengths, lengths, tables))
    return pages, Spans.of(sizes, lengths, tables), list(zip(keys.split(lengths), values.split(lengths), strict=True))


def plain_attention(query, rows, spans, settings):
    """One token at a time, in float64."""
    outputs = []
    for asking, span, place in zip(query.double(), spans.span_of_token, spans.places, strict=True):
        seen = slice(max(0, place + 1 - (settings.window or place + 1)), place + 1)
        keys, values = (x[seen].double().repeat_interleave(len(asking) // x.shape[1], 1) for x in rows[span])
        scores = torch.einsum("hd,khd->hk", asking, keys) * settings.scale
        if settings.soft_cap:
            scores = settings.soft_cap * (scores / settings.soft_cap).tanh()
        if settings.sinks is not None:
            scores = torch.cat([scores, settings.sinks.double()[:, None]], 1)
        outputs.append(torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values))
    return torch.stack(outputs)

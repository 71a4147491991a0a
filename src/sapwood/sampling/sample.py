"""Sampling from exactly the distribution that the learner scores."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.policies import Policy
from sapwood.policies.language import LanguagePolicy
from sapwood.rollouts import Rollouts
from sapwood.rollouts.ids import fresh_ids, uniform
from sapwood.sampling.decoders import Decoder, RowDecoder, TreeDecoder

# Rows decoded together. More are taken in turn, which changes no sample.
_ROWS_AT_ONCE = 512


def sample(
    policy: Policy,
    prompts: Iterable[Sequence[int]],
    *,
    n: int = 1,
    max_new_tokens: int,
    temperature: float = 1.0,
    seed: int | None = None,
    media: Sequence[Mapping[str, Any] | None] | None = None,
    stop: int | Iterable[int] | None = None,
) -> Rollouts:
    """`n` responses to each prompt, in order. Temperature 0 is greedy.

    A response ends with the model's end token, or one of the `stop` tokens, which stays in it; otherwise it is
    `truncated`. With no seed, one is drawn from torch's generator.
    """
    if not isinstance(policy, LanguagePolicy):
        raise ValueError(f"`sample` takes a language policy from `load_policy`, not a {type(policy).__name__}.")
    if n < 1 or max_new_tokens < 1:
        raise ValueError(f"`n` and `max_new_tokens` must be 1 or more, not {n} and {max_new_tokens}.")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"`temperature` must be a finite number, 0 or more, not {temperature}.")
    # A response of one token makes the planner compute each whole prompt and read its last position.
    batch = Rollouts.from_rows({"prompt": prompt, "response": [0]} for prompt in prompts)
    batch = batch if media is None else batch.with_columns(media=media)
    policy.check(batch)
    seed = int(torch.randint(2**62, ())) if seed is None else int(seed)
    ends = _end_tokens(policy, stop)

    rows = []
    step = max(1, _ROWS_AT_ONCE // n)
    with torch.no_grad(), policy.running():
        for first in range(0, len(batch), step):
            part = batch[first : first + step]
            decoder = (RowDecoder if policy.layout == "rows" else TreeDecoder)(policy, part, n)
            rows += _decode(decoder, first * n + np.arange(len(part) * n), n, max_new_tokens, temperature, seed, ends)
    groups, images = fresh_ids(len(batch)), batch.column("media")
    for number, prompt in enumerate(batch.column("prompt")):
        for row in rows[number * n : (number + 1) * n]:
            row |= {"prompt": prompt, "group": groups[number], "temperature": temperature}
            row |= {} if images[number] is None else {"media": images[number]}
    return Rollouts.from_rows(rows)


def _end_tokens(policy: LanguagePolicy, stop: int | Iterable[int] | None) -> list[int]:
    sources = policy.tokenizer, policy.model.config.get_text_config(), getattr(policy.model, "generation_config", None)
    ends: list[Any] = []
    for given in (stop, *(getattr(source, "eos_token_id", None) for source in sources)):
        ends += [] if given is None else given if isinstance(given, Iterable) else [given]
    if not all(isinstance(token, int | np.integer) for token in ends):
        raise ValueError(f"`stop` takes token ids, not {stop!r}.")
    return ends


def _decode(
    decoder: Decoder, numbers: np.ndarray, n: int, max_new_tokens: int, temperature: float, seed: int, ends: list[int]
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"response": [], "rollout_log_probs": []} for _ in numbers]
    running = np.arange(len(rows))
    logits = decoder.start().repeat_interleave(n, 0)
    for step in range(max_new_tokens):
        tokens, log_probs = draw(logits, temperature, uniform(seed, numbers[running], step))
        for row, token, log_prob in zip(running, tokens.tolist(), log_probs.tolist(), strict=True):
            rows[row]["response"].append(token)
            rows[row]["rollout_log_probs"].append(log_prob)
        kept = np.flatnonzero(~np.isin(tokens, ends))
        running = running[kept]
        if not len(running) or step == max_new_tokens - 1:
            break
        logits = decoder.advance(kept, tokens[kept])
    return [row | {"truncated": row["response"][-1] not in ends} for row in rows]


def draw(logits: Tensor, temperature: float, chance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A token for each row of logits, with its log-prob, from the row's number in [0, 1).

    A greedy token is certain, so its log-prob is 0.
    """
    log_probs = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / (temperature or 1)).log_softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        # In fp32 the running sum would stop noticing rare tokens.
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        point = torch.from_numpy(chance).to(logits.device)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, point, right=True).clamp_(max=logits.shape[-1] - 1)
    drawn = log_probs.gather(1, tokens)[:, 0].cpu().numpy()
    if np.isnan(drawn).any():
        raise ValueError("The model's logits are not finite, so there is nothing to sample from. Check its weights.")
    return tokens[:, 0].cpu().numpy(), drawn * (temperature != 0)

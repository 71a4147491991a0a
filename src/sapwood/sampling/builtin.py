"""Sampling from exactly the distribution that the learner scores."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.distributed import gathered, rank
from sapwood.kernels.upload import upload
from sapwood.policies import Policy, require_policy
from sapwood.policies.base import DrawTokens
from sapwood.rollouts import Rollouts
from sapwood.rollouts.ids import fresh_ids, uniform
from sapwood.sampling.decoders import decoder_for, prompts_at_once


def sample(
    policy: Policy,
    prompts: Iterable[Sequence[int]],
    *,
    n: int = 1,
    max_new_tokens: int,
    temperature: float = 1.0,
    seed: int | Sequence[int] | None = None,
    media: Sequence[Mapping[str, Any] | None] | None = None,
    stop: int | Iterable[int] | None = None,
) -> Rollouts:
    """`n` responses to each prompt, in order. Temperature 0 is greedy.

    A response ends with the model's end token, or one of the `stop` tokens, which stays in it; otherwise it is
    `truncated`. With no seed, one is drawn from torch's generator. With a list of seeds, one for each prompt, a
    prompt's draws depend on neither the other prompts nor the rank. On a sharded policy every rank must call it,
    with prompts of its own or none.
    """
    require_policy(policy, "`sample`")
    with gathered(policy):
        if not all(isinstance(count, int | np.integer) and count >= 1 for count in (n, max_new_tokens)):
            raise ValueError(
                f"`n` and `max_new_tokens` must be whole numbers, 1 or more, not {n!r} and {max_new_tokens!r}."
            )
        if not 0 <= temperature < math.inf:
            raise ValueError(f"`temperature` must be a finite number, 0 or more, not {temperature}.")
        stops = [] if stop is None else np.array(list(stop) if isinstance(stop, Iterable) else [stop]).tolist()
        if not all(isinstance(token, int) for token in stops):
            raise ValueError(f"`stop` takes single token ids, not {stop!r}.")
        # A response of one token makes the planner compute each whole prompt and read its last position.
        batch = Rollouts.from_rows({"prompt": prompt, "response": [0]} for prompt in prompts)
        batch = batch if media is None else batch.with_columns(media=media)
        seeds, numbers = random_keys(seed, len(batch), n)

        def choose(logits: Tensor, rows: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
            return draw(logits, temperature, uniform(seeds[rows], numbers[rows], step))

        policy.check_prompts(batch, max_new_tokens)
        with torch.no_grad(), policy.running():
            if policy.samples_itself:
                rows = policy.sample_responses(batch, n=n, max_new_tokens=max_new_tokens, draw=choose)
            else:
                rows = decode(policy, policy.laid_out(batch), n, max_new_tokens, choose, stops + policy.end_tokens())
    groups, images = fresh_ids(len(batch)), batch.column("media")
    for number, prompt in enumerate(batch.column("prompt")):
        for row in rows[number * n : (number + 1) * n]:
            row |= {"prompt": prompt, "group": groups[number], "temperature": temperature}
            row |= {} if images[number] is None else {"media": images[number]}
    return Rollouts.from_rows(rows)


def random_keys(seed: Any, prompts: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """[prompts * n] each: a sample's seed, and its number among the samples of that seed."""
    if seed is None:
        seed = torch.randint(2**62, ())
    samples = np.arange(prompts * n)
    if not np.ndim(seed):
        # Ranks that pass the same seed and prompts still draw different samples.
        return np.full(len(samples), int(seed) % 2**64, np.uint64), samples + (rank() << 40)
    if len(seed) != prompts:
        raise ValueError(f"`seed` lists {len(seed)} seeds for {prompts} prompts. Pass one number, or one for each.")
    return np.array([int(each) % 2**64 for each in seed], np.uint64).repeat(n), samples % n


def decode(
    policy: Policy, prompts: Rollouts, n: int, max_new_tokens: int, choose: DrawTokens, ends: Sequence[int]
) -> list[dict[str, Any]]:
    """The `response`, `rollout_log_probs` and `truncated` of `n` rows for each prompt."""
    rows: list[dict[str, Any]] = [{"response": [], "rollout_log_probs": []} for _ in range(len(prompts) * n)]
    at_once = prompts_at_once(policy, prompts, n, max_new_tokens)
    for first in range(0, len(prompts), at_once):
        part = prompts[first : first + at_once]
        decoder, running = decoder_for(policy, part, n), first * n + np.arange(len(part) * n)
        logits = decoder.start().repeat_interleave(n, 0)
        for step in range(max_new_tokens):
            tokens, log_probs = choose(logits, running, step)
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
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_probs = (logits if temperature in (0, 1) else (logits - logits.amax(-1, True)) / temperature).log_softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        # In fp32 the running sum would stop noticing rare tokens.
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        point = upload(chance, logits.device)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, point, right=True).clamp_(max=logits.shape[-1] - 1)
    drawn = log_probs.gather(1, tokens)[:, 0].cpu().numpy()
    if np.isnan(drawn).any():
        raise ValueError("The model's logits are not finite, so there is nothing to sample from. Check its weights.")
    return tokens[:, 0].cpu().numpy(), drawn * (temperature != 0)

"""Advantage estimators and filters: known faults, episodes of several rows, and the union over ranks."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import sapwood as sw
from sapwood import advantages, correction, functional
from tests.support.objectives import batch_of
from tests.support.ranks import on_ranks

CENTRING = ["grpo", "rloo", "opmd", "opo", "gpg", "pass_at_k", "reinforce_pp_baseline", "gdpo", "gigpo"]
STEPS = {
    **advantages.NAMED,
    "grpo with everything": partial(advantages.grpo, std="batch", rank_penalty=0.3, divide_by_steps=True),
    "gae whitened": partial(advantages.gae, gamma=0.9, lam=0.8, whiten=True),
    "gdpo of two": partial(advantages.gdpo, weights={"reward": 1, "reward_baseline": 0.5}),
    "whiten": advantages.whiten,
    "kl_penalty": partial(advantages.kl_penalty, coefficient=0.1),
    "drop_uniform_groups": partial(advantages.drop_uniform_groups, min_std=0.8),
    "keep_groups": partial(advantages.keep_groups, low=0.0),
    "clip_b": partial(advantages.clip_b, mu=0.3),
    "clip_v": partial(advantages.clip_v, mu=0.1, max_fraction=0.05),
    "correction": lambda batch: correction.apply(batch, correction.Reweight(normalize=True)),
    "nested": advantages.over_ranks(lambda batch: advantages.whiten(advantages.rloo(batch))),
}


def rewarded(rewards, groups=None, **columns):
    groups = groups or [0] * len(rewards)
    return batch_of(*({"reward": r, "group": g, "state": 0} | columns for r, g in zip(rewards, groups, strict=True)))


def flat(batch, name="advantages"):
    return batch.flat(name)[batch.mask].tolist()


def episodes(seed):
    """Shuffled rows of 3 groups of 3 episodes of up to 3 steps, with holes, empty rows and every column."""
    rng, rows = np.random.default_rng(seed), []
    per_token = "old_log_probs ref_log_probs rollout_log_probs teacher_log_probs values necs sum_pi_squared"
    for group, episode in np.ndindex(3, 3):
        for step in range(rng.integers(1, 4)):
            size = rng.integers(5)
            rows.append(
                {"prompt": [len(rows)], "response": rng.integers(9, size=size), "mask": rng.random(size) < 0.8}
                | {"group": f"g{group}", "episode": episode, "step": step, "state": int(rng.integers(2))}
                | {name: rng.normal() for name in ("reward", "reward_baseline", "advantages")}
                | {name: -rng.random(size) - 1 for name in per_token.split()}
                | {"old_entropy": rng.random(size), "sum_pi_squared": rng.random(size)}
                | {"media": {"pixel_values": torch.tensor([len(rows)])} if step else None}
            )
    return sw.Rollouts.from_rows(rows)[rng.permutation(len(rows))]


def assert_same_rows(got, want):
    assert len(got) == len(want) and (not len(got) or set(got.columns) == set(want.columns))
    for one, other in zip(*(sorted(batch, key=lambda row: row["prompt"]) for batch in (got, want)), strict=True):
        assert one["media"] == other["media"]
        for name in one.keys() & {"prompt", "mask", "advantages", "returns", "reward", "token_rewards", "is_weights"}:
            np.testing.assert_allclose(one[name], other[name], rtol=1e-9, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("groups", "rewards", "want"),
    [
        (list("abab"), [1, 5, 0, 3], [0.5, 1, -0.5, -1]),
        ([7, "7", 7, 7, "7"], [3, 1, 0, 0, 0], [2, 0.5, -1, -1, -0.5]),
        ([2**62, 2**62 + 1, 2**62, 2**62 + 1], [1, 5, 0, 3], [0.5, 1, -0.5, -1]),
    ],
)
def test_groups_go_by_id(groups, rewards, want):
    assert advantages.grpo(rewarded(rewards, groups), normalize=False)["advantages"] == pytest.approx(want)


@pytest.mark.parametrize("name", CENTRING)
def test_a_group_of_one_gets_no_advantage(name):
    assert flat(advantages.NAMED[name](rewarded([5, -3], [0, 1]))) == [0, 0]


@pytest.mark.parametrize("name", CENTRING)
@pytest.mark.parametrize(("reward", "count"), [(np.float32(0.9), 8), (0.1, 53), (1e9 + 0.3, 7)])
def test_equal_rewards_give_exactly_no_advantage(name, reward, count):
    batch = rewarded([reward] * count)
    assert flat(advantages.NAMED[name](batch)) == [0] * count
    assert len(advantages.drop_uniform_groups(batch)) == 0


@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e30])
def test_normalising_under_a_mask(junk):
    x = torch.tensor([1, 3, junk])
    assert functional.masked_normalize(x, torch.tensor([1, 1, 0])).tolist() == pytest.approx([-1, 1, 0], abs=2e-5)
    assert functional.masked_normalize(x, torch.zeros(3)).tolist() == [0, 0, 0]
    whitened = advantages.whiten(batch_of({"advantages": x.tolist(), "mask": [1, 1, 0]}), unbiased=False)
    assert whitened["advantages"][0] == pytest.approx([-1, 1, 0])


@pytest.mark.parametrize("hole", [9, math.nan])
@pytest.mark.parametrize("rewards", [{"token_rewards": [0, 0, 1]}, {"token_rewards": [0, math.nan, 1]}, {"reward": 1}])
def test_masked_places_are_stepped_over(hole, rewards):
    batch = advantages.gae(batch_of({"values": [0, hole, 0], "mask": [1, 0, 1]} | rewards), gamma=0.5, lam=1)
    assert batch["advantages"] == batch["returns"] == [[0.5, 0, 1]]


def test_a_reward_on_a_masked_token_goes_to_the_scored_token_before_it():
    def row(episode, step, mask, rewards):
        return {"group": 0, "episode": episode, "step": step, "mask": mask, "token_rewards": rewards, "values": 0}

    rows = row(0, 1, [0, 1, 0], [4, 0, 8]), row(1, 0, [0, 1], [16, 1]), row(0, 0, [1, 0], [0, 2]), row(2, 0, [0], [2])
    batch = batch_of(*(one | {"response": [5] * len(one["mask"])} for one in rows))
    assert advantages.gae(batch, gamma=0)["advantages"] == [[0, 8, 0], [0, 17], [6, 0], [0]]
    assert advantages.reinforce(batch)["advantages"] == [14, 17, 14, 2]


def test_the_reward_lands_on_the_last_scored_token():
    batch = batch_of({"values": [0, 0, 0], "mask": [1, 1, 0], "reward": 1})
    assert advantages.gae(batch, gamma=0.5, lam=1)["advantages"] == [[0.5, 1, 0]]


@pytest.mark.parametrize("empty", [{"response": []}, {"response": [4], "mask": [0]}])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_an_empty_response_writes_its_reward_nowhere(empty, place):
    rows = [{"response": [4, 5], "reward": 0, "values": 0}] * 2
    rows.insert(place, empty | {"reward": 10, "values": 0})
    assert not advantages.gae(batch_of(*rows), gamma=1, lam=1).flat("returns").any()


@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_missing_reward_counts_nowhere(missing):
    assert advantages.grpo(rewarded([1, missing, 0]), normalize=False)["advantages"] == [0.5, 0, -0.5]
    assert len(advantages.drop_uniform_groups(rewarded([1, missing, 1]))) == 0
    assert len(advantages.keep_groups(rewarded([1, missing]), low=1)) == 2
    assert len(advantages.keep_groups(rewarded([missing, missing]))) == 0


@pytest.mark.parametrize("name", sorted(set(advantages.NAMED) - {"distill", "on_policy_distill", "jsd"}))
def test_an_episode_with_no_reward_is_as_if_it_were_not_there(name):
    batch = episodes(0)
    lost = np.array([(row["group"], row["episode"]) == ("g1", 1) for row in batch])
    got = advantages.NAMED[name](batch.with_columns(reward=np.where(lost, np.nan, batch["reward"])))
    assert_same_rows(got[~lost], advantages.NAMED[name](batch[~lost]))
    assert set(flat(got[lost])) == {0}


@pytest.mark.parametrize(
    ("estimator", "row", "cause"),
    [
        (advantages.grpo, {"group": 0}, "grpo needs the column `reward`"),
        (advantages.rloo, {"reward": 1}, "rloo needs the column `group`"),
        (advantages.gae, {"reward": 1}, "gae needs the column `values`"),
        (advantages.distill, {"old_log_probs": [-1]}, "distill needs the column `teacher_log_probs`"),
        (advantages.remax, {"reward": 1}, "remax needs the column `reward_baseline`"),
        (advantages.gigpo, {"reward": 1, "group": 0}, "gigpo needs the column `state`"),
        (advantages.grpo, {"reward": math.inf, "group": 0}, "Row 0: `reward` must be one finite number"),
        (advantages.grpo, {"reward": 1, "group": 0, "episode": 0, "step": 0}, "Rows 0 and 1 have the same"),
        (partial(advantages.gae, gamma=1.5), {"reward": 1, "values": 0}, "gamma"),
    ],
)
def test_bad_input_is_named(estimator, row, cause):
    with pytest.raises(ValueError, match=cause):
        estimator(batch_of(row, row))


def test_an_episode_counts_once_by_its_last_reward():
    steps = [("long", 2, 1), ("short", 0, 0), ("long", 0, 50), ("long", 1, None)]
    batch = batch_of(*({"group": 0, "episode": name, "step": step, "reward": reward} for name, step, reward in steps))
    assert advantages.grpo(batch, normalize=False)["advantages"] == [0.5, -0.5, 0.5, 0.5]
    assert len(advantages.keep_groups(batch, low=0.5, high=0.5)) == 4


@pytest.mark.parametrize("size", [10, 20, 30])
def test_a_success_rate_on_a_bound_is_kept(size):
    for successes, kept in [(0, 0), (size // 10, size), (size * 9 // 10, size), (size, 0)]:
        batch = rewarded([1] * successes + [0] * (size - successes))
        assert len(advantages.keep_groups(batch, low=0.1, high=0.9)) == kept


@given(st.integers(0, 2**32), st.sampled_from([0, 0.5, 0.99, 1]), st.sampled_from([0, 0.9, 1]))
def test_gae_runs_through_an_episode_as_the_plain_recursion(seed, gamma, lam):
    batch = advantages.gae(episodes(seed), gamma=gamma, lam=lam)
    for episode in set(batch.episodes):
        rows = sorted(batch[batch.episodes == episode], key=lambda row: -row["step"])
        reward, gain, value = rows[0]["reward"], 0.0, 0.0
        for row, t in [(one, t) for one in rows for t in np.flatnonzero(one["mask"])[::-1]]:
            gain = reward + gamma * value - row["values"][t] + gamma * lam * gain
            reward, value = 0.0, row["values"][t]
            assert (row["advantages"][t], row["returns"][t]) == pytest.approx((gain, gain + value))


def test_the_kl_penalty_reaches_both_kinds_of_estimator():
    row = {"old_log_probs": [-1, -1], "group": 0, "reward": 1, "values": 0}
    batch = advantages.kl_penalty(batch_of(row | {"ref_log_probs": [-2, -3]}, row | {"ref_log_probs": [-1, -1]}), 0.1)
    assert advantages.grpo(batch, normalize=False)["advantages"] == pytest.approx([-0.15, 0.15])
    assert flat(advantages.gae(batch, gamma=1, lam=1)) == pytest.approx([0.7, 0.8, 1, 1])


def test_gigpo_compares_states_within_a_group():
    batch = rewarded([1, 0, 9, 9], [0, 0, 1, 1])
    assert flat(advantages.gigpo(batch, eps=0)) == [1, -1, 0, 0]


def test_gpg_counts_groups_with_a_signal():
    assert flat(advantages.gpg(rewarded([1, 0, 1, 1], [0, 0, 1, 1]))) == [1, -1, 0, 0]


@pytest.mark.parametrize("name", STEPS)
def test_the_order_of_rows_does_not_matter_and_there_may_be_none(name):
    batch = episodes(1)
    assert_same_rows(STEPS[name](batch[::-1]), STEPS[name](batch))
    assert len(STEPS[name](batch[:0])) == 0


def on_a_rank(batch, alone, kl):
    rank = dist.get_rank()
    for own in (batch[rank::2], batch if rank else batch[:0]):
        for name, step in STEPS.items():
            assert_same_rows(step(own), alone[name][[prompt in own["prompt"] for prompt in alone[name]["prompt"]]])
        assert advantages.mean_kl(own) == pytest.approx(kl)
    with pytest.raises(ValueError, match=r"`group`, which row 0 \(of rank 1\) lacks"):
        advantages.grpo(batch_of({"reward": 1, "group": None if rank else 0}))
    assert flat(advantages.whiten(batch_of({"advantages": 1 + 2 * rank}), unbiased=False)) == pytest.approx(
        [2 * rank - 1]
    )
    normalize = partial(functional.masked_normalize, eps=0, group=dist.group.WORLD)
    assert normalize(torch.tensor([1.0 + 2 * rank])).item() == 2 * rank - 1
    assert normalize(torch.tensor([1.0, 3.0] * rank)).tolist() == [-1, 1] * rank


def test_each_rank_gets_its_share_of_the_result_on_the_union():
    batch = episodes(2)
    on_ranks(2, on_a_rank, batch, {name: step(batch) for name, step in STEPS.items()}, advantages.mean_kl(batch))

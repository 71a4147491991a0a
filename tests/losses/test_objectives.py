"""Every objective through a tiny model, however the batch is split, against the plain reference (1e-4, fp32)."""

import copy
import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sapwood as sw
from sapwood import correction, losses
from sapwood.correction import Reject, Reweight
from tests.support.models import assert_matches_reference, reference_result, relative_error, tiny_learner
from tests.support.objective_models import MODES, forest, learner_of, near_policy, policy
from tests.support.objectives import Result, batch_of, every_loss

LOSSES = every_loss()


@pytest.mark.parametrize("label", LOSSES)
@settings(max_examples=3)
@given(st.integers(0, 2**32))
def test_every_objective_under_any_split(label, seed):
    rng, loss = np.random.default_rng([seed, *label.encode()]), LOSSES[label]
    if rng.random() < 0.7 and not isinstance(loss, losses.DPO):
        mode = rng.choice(MODES)
        loss = sum(coefficient * replace(term, **mode) for coefficient, term in loss.terms)
    batch, skip = forest(rng.integers(2**32), pairs=isinstance(loss, losses.DPO)), rng.random() < 0.7
    want, gradients = reference_result(policy("tree"), batch, loss, skip_zero_advantage=skip)
    for layout, max_tokens in zip(["tree", "packed", "rows"], rng.permutation([1, 12, 30, 4096]), strict=False):
        learner = learner_of(int(max_tokens), layout, skip_zero_advantage=skip)
        got = learner.forward_backward(batch[rng.permutation(len(batch))], loss)
        assert {name: got[name] for name in want} == pytest.approx(want, rel=1e-4, abs=1e-5)
        assert relative_error(learner.gradients(), gradients) <= 1e-4


@pytest.mark.parametrize("label", LOSSES)
def test_a_loss_is_a_frozen_picklable_value(label):
    loss = LOSSES[label]
    assert pickle.loads(pickle.dumps(loss)) == loss
    assert hash(copy.deepcopy(loss)) == hash(loss)
    with pytest.raises(AttributeError):
        loss.terms[0][1].aggregate = "token-sum"


@pytest.mark.parametrize("label", [label for label, loss in LOSSES.items() if not isinstance(loss, losses.DPO)])
def test_a_term_vanishes_at_zero_advantage_if_it_says_so(label):
    batch = forest(3)
    batch = batch.with_columns(advantages=[0.0] * len(batch), log_probs=[[-1.0] * n for n in batch.lengths])
    for _, term in LOSSES[label].terms:
        if term.vanishes_at_zero_advantage:
            result = Result(term, batch)
            assert result.loss == 0 and not result.gradient.any()


@pytest.mark.parametrize("loss", [losses.ClipCov(fraction=0.1, cov_low=0.0), losses.KLCov(fraction=0.07)], ids=repr)
def test_draws_and_ties_ignore_the_order_and_the_split(loss):
    # Rows that start alike and share an advantage tie; their lengths differ, so it matters which one is picked.
    rows = [
        {"prompt": [4, 5, group], "response": [7, 8, 9] + [member] * member, "advantages": member % 2 - 0.5}
        for group in range(2)
        for member in range(6)
    ]
    batch, loss = near_policy(rows, np.random.default_rng(0)), replace(loss, aggregate="seq-mean-token-mean")
    selections = []
    for seed, (layout, max_tokens) in enumerate([("tree", 4096), ("tree", 9), ("packed", 25), ("rows", 1)]):
        order, statistics = np.random.default_rng(seed).permutation(len(batch)), {}
        learner_of(max_tokens, layout).forward_backward(batch[order], loss, statistics=statistics)
        selections.append(statistics[f"{loss.name}/selected_fraction"].padded()[order.argsort()])
    assert selections[0].sum() == int(loss.fraction * batch.mask.sum())
    assert all(torch.equal(selection, selections[0]) for selection in selections)


def test_dpo_is_the_plain_pairwise_loss_even_when_a_pair_is_split():
    batch, model = forest(5, pairs=True), copy.deepcopy(policy("tree").model)
    rewards = torch.zeros(len(batch) // 2, 2, dtype=torch.float64)
    for row, scores in zip(batch, sw.reference.score(model, batch), strict=True):
        moved = (scores["log_probs"] - torch.tensor(row["ref_log_probs"])) * torch.tensor(row["mask"])
        rewards[row["group"], row["chosen"]] = 0.3 * moved.sum()
    want = -(rewards[:, 1] - rewards[:, 0]).sigmoid().log().mean()
    model.zero_grad()
    want.backward()
    learner = learner_of(max_tokens=1)
    assert learner.forward_backward(batch, losses.DPO(beta=0.3))["loss"] == pytest.approx(want.item(), rel=1e-4)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert relative_error({name: learner.gradients()[name] for name in gradients}, gradients) < 1e-4


@pytest.mark.parametrize("chosen", [[1, 1], [0, 0], [1, 0, 0], [1]])
def test_dpo_refuses_a_group_that_is_not_a_pair(chosen):
    batch = batch_of(*({"group": 0, "chosen": flag, "log_probs": [-1], "ref_log_probs": [-1]} for flag in chosen))
    with pytest.raises(ValueError, match=f"DPO.*`group`.*row 0 has {sum(chosen)} chosen"):
        Result(losses.DPO(), batch)


def test_a_ratio_for_each_action_leaves_out_masked_tokens():
    row = {"log_probs": [0.1, 0.2, 9, 0.4, 0.5], "old_log_probs": [0] * 5, "mask": [1, 1, 0, 1, 1], "advantages": -1}
    result = Result(losses.PPO(ratio="product", ratio_tokens=2), batch_of(row, row))
    ratios = np.exp([0.3, 0.3, 0.4, 0.5] * 2)
    np.testing.assert_allclose(result.statistics["ppo/ratio"], ratios)
    np.testing.assert_allclose(result.gradient, ratios * ([2, 2, 1, 1] * 2) / 8)


def test_demonstrations_need_no_advantages_beside_sampled_rows():
    sampled = {"log_probs": [-1, -1], "old_log_probs": [-1, -1], "advantages": 2, "expert": False}
    result = Result(losses.NAMED["mix"](mu=0.25), batch_of(sampled, {"log_probs": [-3], "expert": True}))
    assert result.loss == pytest.approx(0.75 * -2 + 0.25 * 3)


def test_a_critic_alone_leaves_out_the_vocabulary_head():
    learner = learner_of()
    assert_matches_reference(learner, forest(1), losses.Value())
    assert learner.policy.model.lm_head.weight.grad is None


def test_a_shared_trunk_takes_one_pass_for_policy_and_critic():
    batch = forest(2)
    both, alone = (
        learner_of(skip_zero_advantage=False).forward_backward(batch, loss)["tokens/computed"]
        for loss in (losses.PPO() + losses.Value(), losses.PPO())
    )
    assert both == alone


def test_a_critic_learns_its_returns():
    learner = tiny_learner(value_head=True, optimizer=lambda params: torch.optim.Adam(params, lr=3e-3))
    batch = batch_of(*({"response": [n, n + 1], "returns": [n / 4, 1 - n / 4]} for n in range(4)))
    history = [learner.update(batch, losses.Value(clip=None)) for _ in range(40)]
    assert history[0]["value/explained_variance"] < 0.5 < 0.95 < history[-1]["value/explained_variance"]


@pytest.mark.parametrize(
    "loss",
    [
        losses.DecoupledPPO(weight_cap=1.2),
        losses.PPO(correction=Reweight(normalize=True)),
        losses.KLCov(fraction=0.3),
        losses.GSPO() + losses.KL("corrected_k3"),
    ],
    ids=repr,
)
def test_one_step_supplies_old_log_probs(loss):
    batch, results = forest(4), []
    fresh = batch.select(*set(batch.columns) - {"old_log_probs"})
    for given_batch in (fresh, fresh.with_columns(old_log_probs=learner_of().score(batch).log_probs)):
        learner = learner_of(optimizer=lambda params: torch.optim.SGD(params, lr=0))
        results.append(learner.update(given_batch, loss))
    for name in ("loss", "grad_norm"):
        assert results[0][name] == pytest.approx(results[1][name], rel=1e-4)


def test_a_correction_is_the_same_in_the_batch_and_in_the_loss():
    rules = Reweight(high=1.3, normalize=True), Reject(level="seq-mean", low=0.8, high=1.2)
    batch = forest(6).select("advantages", "old_log_probs", "rollout_log_probs")
    batch = batch.with_columns(log_probs=batch["old_log_probs"])
    in_loss, in_batch = (
        Result(losses.PPO(correction=rules), batch),
        Result(losses.PPO(), correction.apply(batch, *rules)),
    )
    assert 0 < in_loss.metrics["ppo/behaviour_kept"] < 1
    np.testing.assert_allclose(in_loss.gradient, in_batch.gradient, rtol=1e-12)


def test_the_sampler_is_compared_with_the_old_and_the_current_policy():
    batch = batch_of({"response": [4, 5, 6], "advantages": 1}, {"response": [7], "advantages": -1})
    current = learner_of().score(batch).log_probs
    batch = batch.with_columns(old_log_probs=[x - 0.5 for x in current], rollout_log_probs=[x + 0.25 for x in current])
    for max_tokens in (1, 4096):
        metrics = learner_of(max_tokens).forward_backward(batch, losses.PPO())
        assert (metrics["sampler/current/kl"], metrics["sampler/old/kl"]) == pytest.approx((0.25, 0.75), abs=1e-5)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: losses.PPO(clip_low=-0.1), "clip_low"),
        (lambda: losses.PPO(clip_high=float("nan")), "clip_high"),
        (lambda: losses.PPO(clip_high="0.2"), "clip_high"),
        (lambda: losses.PPO(dual_clip=1.0), "dual_clip"),
        (lambda: losses.PPO(ratio="row"), "ratio.*sequence"),
        (lambda: losses.PPO(ratio_tokens=7), "ratio_tokens"),
        (lambda: losses.PPO(aggregate="seq-mean-token-sum-norm"), "norm_length"),
        (lambda: losses.PPO(correction=2.0), "Reweight"),
        (lambda: losses.DecoupledPPO(correction=Reweight()), "twice"),
        (lambda: losses.KL("k4"), "k4.*k3"),
        (lambda: losses.DPO(aggregate="token-mean"), "aggregate"),
        (lambda: losses.CHORD(mu=2), "mu"),
        (lambda: losses.AdaptiveKL(coefficient=0.1, target=0.1, horizon=1).updated(0.0, 64), "horizon"),
        (lambda: Reject(), "bound"),
        (lambda: Reweight(low=3.0), "high"),
    ],
)
def test_a_bad_setting_is_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_a_setting_that_a_subclass_would_silently_lose_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Mine(losses.Term):
        aggregate = "token-sum"

    with pytest.raises(ValueError, match=r"Mine sets `aggregate`.*annotation"):
        Mine()


def test_a_row_reduction_without_row_scope_is_refused():
    class Mine(losses.Term):
        def per_token(self, tokens):
            return tokens.row_mean(tokens.log_probs)

    with pytest.raises(ValueError, match="scope"):
        learner_of().forward_backward(forest(1), Mine())

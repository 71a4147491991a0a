"""Uneven work, global decisions, and bad input on one rank."""

import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import sapwood as sw
from sapwood.distributed import rank, world_size
from sapwood.distributed.access import local, whole
from tests.support.hybrids import tiny_hybrid
from tests.support.models import random_rows, relative_error, tiny_model
from tests.support.parallel import Program, assert_as_one_process, own, weights
from tests.support.ranks import on_ranks
from tests.support.vision import image_rows, tiny_vlm

L = sw.losses
ROWS = random_rows(3, 8)


def row(length, advantage=1.0, first=1, **columns):
    return {"prompt": [first], "response": list(range(length)), "advantages": advantage} | columns


def one_update(rows, owners):
    learner = Program(rows, None).make(optimizer=partial(torch.optim.SGD, lr=1.0))
    return learner.update(own(rows, owners), L.PPO()), weights(learner)


@pytest.mark.parametrize("owners", [[0, 1], [1, 0], [1, 1]])
def test_each_row_counts_once_wherever_it_falls(owners):
    rows = [row(1, 1.0), row(3, -1.0, first=2)]
    _, want = one_update(rows, owners)
    for metrics, got in on_ranks(2, one_update, rows, owners):
        assert (metrics["loss"], metrics["tokens/scored"]) == pytest.approx((0.5, 4))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "owners"),
    [
        ([row(7, first=n) for n in range(4)], [0, 1, 1, 1]),
        ([row(7, first=n) for n in range(3)], [1, 1, 1]),
        ([row(7, mask=[0] * 7), row(7, first=2)], [0, 1]),
        ([row(7, mask=[0] * 7), row(0)], [0, 1]),
        ([], []),
    ],
)
def test_ranks_with_more_passes_than_others(rows, owners):
    assert_as_one_process(2, Program(rows, L.REINFORCE(), owners, learner={"max_tokens": 8}))


def plant(learner, values):
    """Gradients of 0, but for the first entry of each rank's shard of one weight."""
    for _, parameter in learner.policy.trainable():
        parameter.grad = torch.zeros_like(parameter)
    local(parameter.grad)[0, 0] = values[rank() % len(values)]
    return local(parameter)[0, :1]


def clipped(mesh):
    learner = Program([], None).make(optimizer=partial(torch.optim.SGD, lr=1.0), mesh=mesh)
    entry = plant(learner, [3.0, 4.0])
    before = float(entry)
    return learner.optim_step()["grad_norm"], before - float(entry)


@pytest.mark.parametrize(("size", "mesh"), [(2, None), (4, (2, 2))])
def test_clipping_is_by_the_whole_norm(size, mesh):
    for number, result in enumerate(on_ranks(size, clipped, mesh)):
        assert result == pytest.approx((5, [0.6, 0.8][number % 2]), abs=1e-6)


def whitened():
    return sw.advantages.whiten(sw.Rollouts.from_rows([row(1, [1.0, 3.0][rank()])]), unbiased=False)["advantages"]


def test_advantages_are_normalised_over_ranks():
    assert torch.tensor(on_ranks(2, whitened)).flatten().tolist() == pytest.approx([-1, 1], abs=1e-3)


def overflow(folder, value):
    program = Program(ROWS, None, policy={"precision": "fp16"})
    learner = program.make()
    start, before = learner.loss_scale, weights(learner)
    plant(learner, [1.0, value])
    skipped = learner.optim_step()["skipped"]
    torch.testing.assert_close(weights(learner), before, rtol=0, atol=0)
    learner.save(folder)
    resumed = program.make()
    resumed.load(folder)
    return start, skipped, learner.loss_scale, resumed.loss_scale


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_on_one_rank_halves_every_scale(tmp_path, value):
    assert on_ranks(2, overflow, tmp_path / "saved", value) == [(65536, 1, 32768, 32768)] * 2


def groups_of_their_own():
    torch.manual_seed(0)
    batch = sw.sample(Program([], None).make().policy, [[1, 3 + rank()]], n=2, max_new_tokens=2, seed=0)
    return sw.advantages.grpo(batch.with_columns(reward=[rank()] * 2))["advantages"]


def test_groups_of_different_ranks_do_not_merge():
    assert on_ranks(2, groups_of_their_own) == [[0, 0], [0, 0]]


def state(learner):
    moments = [{name: whole(x).clone() for name, x in one.items()} for one in learner.optimizer.state.values()]
    return weights(learner), moments, learner.scheduler.get_last_lr()


def with_a_bad_step(value):
    learners = [Program(ROWS, None).make(scheduler=torch.optim.lr_scheduler.LinearLR) for _ in range(2)]
    for learner in learners:
        learner.update(own(ROWS), L.PPO())
    plant(learners[0], [value, 1.0])
    assert learners[0].optim_step()["skipped"] == 1
    torch.testing.assert_close(*map(state, learners), rtol=0, atol=0)
    assert learners[0].update(own(ROWS), L.PPO()) == learners[1].update(own(ROWS), L.PPO())
    torch.testing.assert_close(*map(state, learners), rtol=0, atol=0)


def test_a_bad_gradient_on_one_rank_changes_nothing():
    with_a_bad_step(math.inf)
    on_ranks(2, with_a_bad_step, math.nan)


def small_steps():
    model = tiny_model(num_hidden_layers=1).bfloat16()
    model.model.layers[0].mlp.up_proj.weight.data.fill_(1)
    policy = sw.load_policy(model, precision="bf16", trainable=lambda name: "up_proj" in name)
    learner = sw.Learner(policy, optimizer=partial(torch.optim.AdamW, lr=1e-4, weight_decay=0), max_grad_norm=None)
    ((_, weight),) = policy.trainable()
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        learner.optim_step()
    return whole(weight).unique().tolist()


def test_small_steps_add_up_in_sharded_masters():
    assert on_ranks(2, small_steps) == [pytest.approx([0.99], abs=1e-5)] * 2


def accumulated(precision):
    program = Program(ROWS, None, policy={"precision": precision})
    learner = program.make(optimizer=partial(torch.optim.SGD, lr=1.0), max_grad_norm=0.01, max_tokens=10)
    before, parts = weights(learner), []
    for rows in (ROWS[:4], ROWS[4:]):
        learner.forward_backward(own(rows), 0.1 * L.SFT())
        alone = program.make(max_tokens=10)
        alone.forward_backward(own(rows), 0.1 * L.SFT())
        parts.append(alone.gradients())
    total = {name: parts[0][name] + parts[1][name] for name in before}
    norm = float(torch.cat([x.flatten() for x in total.values()]).norm())
    assert learner.optim_step()["grad_norm"] == pytest.approx(norm, rel=1e-4)
    applied = {name: before[name] - x for name, x in weights(learner).items()}
    assert relative_error(applied, {name: 0.01 * x / norm for name, x in total.items()}) < 1e-3  # the weights' rounding


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_comes_once_after_accumulating_and_unscaling(precision):
    on_ranks(2, accumulated, precision)


def then_no_advantage(skip):
    learner = Program(ROWS, None).make(skip_zero_advantage=skip)
    learner.update(own(ROWS), L.PPO())
    before = weights(learner)
    metrics = learner.update(own([one | {"advantages": 0.0} for one in ROWS]), L.PPO())
    assert (metrics["tokens/computed"] == 0) == skip and relative_error(weights(learner), before) > 1e-3
    return weights(learner)


def test_momentum_and_decay_go_on_when_no_row_is_computed():
    want = then_no_advantage(False)
    for got in on_ranks(2, then_no_advantage, True):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@dataclass(frozen=True, kw_only=True)
class Fussy(L.Term):
    def per_token(self, tokens):
        if len(tokens.log_probs) == 5:
            raise ValueError("not five tokens")
        return -tokens.log_probs


def refusals():
    """Each mistake is rank 1's. All ranks must hear of it, and then work as before."""
    good, wrong = [row(2), row(3, first=2)], rank() == 1
    learner = Program([], None).make()
    learner.forward_backward(sw.Rollouts.from_rows(good), L.REINFORCE())
    want, before = learner.gradients(), weights(learner)

    def refused(message, bad=good[1], loss=L.REINFORCE(), call=learner.update):  # noqa: B008
        with pytest.raises(ValueError, match=message):
            call(sw.Rollouts.from_rows([good[0], bad] if wrong else good), loss)

    refused("Row 1: `response` holds token 99", good[1] | {"response": [99]})
    refused("Row 1: `temperature`", good[1] | {"temperature": 0})
    refused(r"`advantages`, which row 1 \(of rank 1\) lacks", good[1] | {"advantages": None})
    refused(r"ow 1 \(of rank 1\)", good[1] | {"advantages": None}, call=lambda batch, _: sw.advantages.whiten(batch))
    refused("cannot be sent", good[1] | {"mine": lambda: None})
    refused("Expected Rollouts", call=lambda batch, loss: learner.score(good if wrong else batch))
    refused("disagree on `loss`", loss=L.PPO(clip_high=0.2 + 0.1 * rank()))
    refused("disagree on `epochs`", call=partial(learner.update, epochs=1 + rank()))
    refused("disagree on `call`", call=learner.forward_backward if wrong else learner.update)
    refused("not five tokens", row(5, first=3), Fussy(), sw.Learner(learner.policy, max_tokens=1).forward_backward)
    with pytest.raises(ValueError, match="Row 0: `prompt` holds token 99"):
        sw.sample(learner.policy, [[99 if wrong else 1]], max_new_tokens=2)
    learner.policy.zero_grad()
    learner.forward_backward(sw.Rollouts.from_rows(good), L.REINFORCE())
    torch.testing.assert_close((learner.gradients(), weights(learner)), (want, before), rtol=0, atol=0)


def test_bad_input_on_one_rank_raises_on_all():
    on_ranks(2, refusals)


def fails_midway():
    learner = Program([], None).make(max_tokens=1)
    good, bad = [row(9), row(8, first=2)], [row(9), row(8, first=2), row(5, first=3), row(7, first=4)]
    with pytest.raises(ValueError, match="not five tokens"):
        learner.forward_backward(own(bad), Fussy())
    assert not any(x.any() for x in learner.gradients().values())
    learner.forward_backward(own(good), Fussy())
    want = learner.gradients()
    with pytest.raises(ValueError, match="not five tokens"):
        learner.forward_backward(own(bad), Fussy())
    for call in (learner.optim_step, learner.gradients, partial(learner.update, own(good), Fussy())):
        with pytest.raises(ValueError, match="failed midway"):
            call()
    learner.policy.zero_grad()
    learner.forward_backward(own(good), Fussy())
    torch.testing.assert_close(learner.gradients(), want, rtol=0, atol=0)


def test_no_step_takes_the_gradient_of_a_call_that_failed_midway():
    fails_midway()
    on_ranks(2, fails_midway)


def bad_image():
    rows = image_rows("llava")
    learner = Program([], None, model=partial(tiny_vlm, "llava")).make(max_tokens=30)
    learner.forward_backward(own(rows), L.SFT())
    want = learner.gradients()
    bad = rows[6] | {"media": {"pixel_values": torch.zeros(1, 5, 16, 16)}}  # only the tower minds five channels
    with pytest.raises(ValueError, match=r"Row 2 \(of rank 1\): `media` does not fit"):
        learner.forward_backward(sw.Rollouts.from_rows([*rows[:2], bad] if rank() else rows), L.SFT())
    learner.policy.zero_grad()
    learner.forward_backward(own(rows), L.SFT())
    torch.testing.assert_close(learner.gradients(), want, rtol=0, atol=0)


def test_an_image_that_only_the_tower_refuses_raises_on_all():
    on_ranks(2, bad_image)


def bad_settings():
    def refused(message, model=tiny_model, policy=None, **settings):
        with pytest.raises(ValueError, match=message):
            Program([], None, model=model, policy=policy or {}).make(**settings)

    refused(f"must divide the number of ranks, {world_size()}", sequence_parallel=3)
    refused("`mesh` must be", mesh=(3, 1))
    if world_size() == 1:
        return
    refused("needs a transformers decoder", policy={"layout": "rows"}, sequence_parallel=2)
    refused("needs a transformers decoder", partial(tiny_model, "mamba"), sequence_parallel=2)
    refused("convolution layers", tiny_hybrid, sequence_parallel=2)
    refused("disagree on `sequence_parallel`", sequence_parallel=1 + rank())
    refused("disagree on `model.model.layers.1", partial(tiny_model, num_hidden_layers=1 + rank()))
    with pytest.raises(ValueError, match="sharded this policy in another way"):
        sw.Learner(Program([], None).make().policy, mesh=(2, 1))
    learner = Program([], None, model=partial(tiny_vlm, "gemma3")).make(sequence_parallel=2)
    with pytest.raises(ValueError, match="`sequence_parallel` cannot split"):
        learner.score(own(image_rows("gemma3")))


def test_settings_that_cannot_work_are_refused():
    bad_settings()
    on_ranks(2, bad_settings)

"""Replaying a mixture's routes, and its balancing loss."""

import copy
from functools import partial

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import sapwood as sw
from sapwood.integrations.verl import loss_function
from tests.cuda_stand_in import measure, on_stand_in
from tests.support.mixtures import EXPERTS, FAMILIES, LAYERS, K, tiny_mixture, with_routes
from tests.support.models import (
    assert_matches_reference,
    random_rows,
    relative_error,
    tiny_learner,
    tiny_model,
    with_sampling_masks,
)
from tests.support.parallel import Program, assert_as_one_process
from tests.support.robots import as_rollouts, robot, trajectories

L = sw.losses
LOSS = L.PPO() - 0.1 * L.Entropy() + L.Balancing()
# Branches off a long prefix, which is held, and a row that ends inside it.
HELD = [{"prompt": [3, 4] * 4, "response": [5, 6] * 8 + [n] * 5} for n in range(3)]
HELD += [{"prompt": [3], "response": [4, 3, 4]}]
ROWS = with_routes(random_rows(5, 8, 14))


def agreeing(rows, seed=0):
    """Routes that depend on the position alone."""
    routes = np.random.default_rng(seed).random((40, LAYERS, EXPERTS)).argsort()[..., :K]
    return [row | {"routed_experts": routes[: len(row["prompt"] + row["response"]) - 1]} for row in rows]


WEIGHTS_BY_HAND = {
    "qwen3_moe": lambda logits, chosen: logits.gather(1, chosen).softmax(1),
    "gpt_oss": lambda logits, chosen: logits.gather(1, chosen).softmax(1),
    "deepseek_v2": lambda logits, chosen: logits.softmax(1).gather(1, chosen),
    "deepseek_v3": lambda logits, chosen: 2.5 * torch.nn.functional.normalize(logits.sigmoid().gather(1, chosen), 1),
}


def forced_by_hand(model, family, row):
    """The row's summed log-prob, with each router's formula written out."""

    def force(chosen, router, inputs, output):
        return output[0], WEIGHTS_BY_HAND[family](output[0], chosen), chosen

    routers = [module for name, module in model.named_modules() if name.endswith(("mlp.gate", "mlp.router"))]
    routes = torch.tensor(row["routed_experts"]).unbind(1)
    hooks = [router.register_forward_hook(partial(force, x)) for router, x in zip(routers, routes, strict=True)]
    ids = torch.tensor(row["prompt"] + row["response"])
    log_probs = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
    for hook in hooks:
        hook.remove()
    return log_probs[len(row["prompt"]) - 1 :].sum()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_that_of_a_plain_model_forced_onto_those_experts(family, checkpointing):
    rows, model = agreeing(HELD) + agreeing(HELD[:1], seed=1), tiny_mixture(family)
    plain = copy.deepcopy(model)
    (-sum(forced_by_hand(plain, family, row) for row in rows)).backward()
    policy = sw.load_policy(model, precision="fp32", activation_checkpointing=checkpointing)
    learner, batch = sw.Learner(policy, max_tokens=30), sw.Rollouts.from_rows(rows)
    metrics = learner.forward_backward(batch, L.SFT(aggregate="token-sum"))
    assert relative_error(learner.gradients(), {name: x.grad for name, x in plain.named_parameters()}) < 1e-4
    assert metrics["tokens/computed"] == (24 + 3 * 4) + 28  # the first rows' tree, and the last row on its own
    assert metrics["experts/rerouted"] > 0.5
    assert_matches_reference(learner, batch, L.SFT() + L.Balancing())
    assert_matches_reference(learner, batch.without("routed_experts"), L.Balancing())


@pytest.fixture(scope="module", params=["tree", "packed", "rows"])
def policy(request):
    return sw.load_policy(tiny_mixture(), precision="fp32", layout=request.param, value_head=True)


@settings(max_examples=8)
@given(st.integers(0, 2**32), st.integers(0, 7), st.sampled_from([1, 12, 1000]), st.booleans())
def test_any_split_gives_the_reference_gradient(policy, seed, count, max_tokens, whole_rows):
    batch = sw.Rollouts.from_rows(with_routes(with_sampling_masks(random_rows(seed, count)), seed))
    loss = LOSS + L.Value() + (L.GSPO(clip_low=0.9, clip_high=9) + L.KLCov() if whole_rows else L.KL())
    assert_matches_reference(sw.Learner(policy, max_tokens=max_tokens), batch, loss)


def test_rows_share_a_position_only_if_their_routes_agree():
    row = agreeing([{"prompt": [3, 4, 5, 6, 7, 8], "response": [9]}])[0]
    reordered, changed = row["routed_experts"][..., ::-1], row["routed_experts"].copy()
    changed[4, 1] = (changed[4, 1] + 1) % EXPERTS
    learner = tiny_learner(tiny_mixture())
    for other, tokens in [(reordered, 6), (changed, 6 + 2), (None, 6 + 6)]:
        learner.score(sw.Rollouts.from_rows([row, row | {"routed_experts": other}]))
        assert learner.tokens_by_rank.sum() == tokens


def test_a_models_own_routes_change_nothing_and_balancing_is_transformers_own_for_one_layer():
    model, ids = tiny_mixture(num_hidden_layers=1), torch.arange(3, 20)
    router_logits = model(ids[None, :-1], output_router_logits=True).router_logits
    learner, row = tiny_learner(model), {"prompt": ids[:1], "response": ids[1:]}
    free = learner.forward_backward(sw.Rollouts.from_rows([row]), L.SFT() + L.Balancing())
    row["routed_experts"] = router_logits[0].topk(K).indices[:, None]
    replayed = learner.forward_backward(sw.Rollouts.from_rows([row]), L.SFT() + L.Balancing())
    assert replayed.pop("experts/rerouted") == 0
    assert (free.pop("tokens/computed"), replayed.pop("tokens/computed")) == (32, 16)
    assert replayed == pytest.approx(free)
    assert K * free["balancing/loss"] == pytest.approx(load_balancing_loss_func(router_logits, EXPERTS, K).item())


@pytest.mark.parametrize("experts", [[], ["mlp.gate.weight", "mlp.experts.down_proj"]], ids=["attention", "experts"])
def test_lora(experts):
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], target_parameters=experts, init_lora_weights=False)
    policy = sw.load_policy(tiny_mixture(), precision="fp32", lora=lora, activation_checkpointing=True)
    assert_matches_reference(sw.Learner(policy, max_tokens=20), sw.Rollouts.from_rows(ROWS), LOSS)


@pytest.mark.parametrize(("team", "checkpointing"), [(1, False), (1, True), (2, True)])
def test_several_ranks(team, checkpointing):
    rows = ROWS + [row | {"advantages": 1.0, "old_log_probs": [-4.0] * len(row["response"])} for row in agreeing(HELD)]
    program = Program(
        rows,
        LOSS,
        model=tiny_mixture,
        policy={"activation_checkpointing": checkpointing},
        learner={"max_tokens": 30 // team},
        parallel={"sequence_parallel": team},
        updates=1,
    )
    assert_as_one_process(2, program)


@on_stand_in()
def test_on_a_device_replay_adds_no_wait_to_a_pass():
    learner, batch = tiny_learner(tiny_mixture(), max_tokens=1000), sw.Rollouts.from_rows(agreeing(HELD))
    assert_matches_reference(learner, sw.Rollouts.from_rows(ROWS), LOSS)

    def waits(rows):
        with measure() as usage:
            learner.score(rows)
        return usage.waits

    assert waits(batch) == waits(batch.without("routed_experts"))


def phimoe():
    return tiny_model("phimoe", num_local_experts=EXPERTS, num_experts_per_tok=K)


@pytest.mark.parametrize(
    ("model", "routes", "message"),
    [
        (tiny_model, [[0, 1]] * 2, "cannot be replayed on LlamaForCausalLM, because it has no layer with"),
        (phimoe, [[0, 1]] * 2, "cannot be replayed on PhimoeForCausalLM, because its routers do not choose by"),
        (tiny_mixture, [[0, 1]] * 3, "has 3 layers of 2 experts, but Qwen3MoeForCausalLM has 2 mixture layers"),
        (tiny_mixture, [[0, 1, 2]] * 2, "has 2 layers of 3 experts"),
        (tiny_mixture, [[0, 1], [8, 1]], "holds expert 8"),
    ],
)
def test_routes_that_the_model_cannot_take_are_refused(model, routes, message):
    row = {"prompt": [3], "response": [4]}
    with pytest.raises(ValueError, match=f"Row 1: `routed_experts` {message}"):
        tiny_learner(model()).score(sw.Rollouts.from_rows([row, row | {"routed_experts": [routes]}]))


def test_balancing_needs_routers():
    with pytest.raises(ValueError, match="Balancing cannot be computed for LlamaForCausalLM"):
        tiny_learner().forward_backward(sw.Rollouts.from_rows(HELD), L.Balancing())
    with pytest.raises(ValueError, match="Balancing cannot be exact inside verl"):
        loss_function(L.Balancing())
    batch = as_rollouts(trajectories("parallel"), "parallel")
    with pytest.raises(ValueError, match="because it is a robot policy"):
        sw.Learner(robot("module", "parallel")).forward_backward(batch, L.Balancing())

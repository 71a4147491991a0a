"""Rows with a `sampling_mask`, through the learner."""

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sapwood as sw
from tests.cuda_stand_in import measure, on_stand_in
from tests.models.test_heads_and_adapters import Copying, Sine
from tests.support.models import (
    VOCABULARY,
    assert_matches_reference,
    forests,
    random_rows,
    reference_result,
    relative_error,
    tiny_learner,
    tiny_model,
    with_sampling_masks,
)
from tests.support.parallel import Program, assert_as_one_process
from tests.support.robots import FIRST_ID, as_rollouts, robot, trajectories

L = sw.losses
LOSS = L.PPO() + 0.1 * L.KL() - 0.1 * L.Entropy()
ROWS = with_sampling_masks(random_rows(5, 10, 14))
BATCH = sw.Rollouts.from_rows(ROWS)


@pytest.fixture(scope="module", params=[VOCABULARY, 400], ids=["all logits", "the kept logits"])
def policy(request):
    model = tiny_model(vocab_size=request.param, tie_word_embeddings=True)
    return sw.load_policy(model, precision="fp32", value_head=True)


@given(forests, st.sampled_from([1, 9, 1000]), st.sampled_from([LOSS + L.Value(), L.GSPO(clip_low=0.9, clip_high=9)]))
def test_any_split_gives_the_reference_gradient(policy, rows, max_tokens, loss):
    batch = sw.Rollouts.from_rows(with_sampling_masks(rows))
    assert_matches_reference(sw.Learner(policy, max_tokens=max_tokens), batch, loss)


def test_rows_that_share_a_position_each_take_their_own_mask(policy):
    lists = [[4, 9], [9, 4], [4, 9], [4], [4, 9, 11], [], list(range(VOCABULARY))]
    rows = [{"prompt": [1, 2], "response": [4], "temperature": 0.5, "sampling_mask": [kept]} for kept in lists]
    scores = sw.Learner(policy).score(sw.Rollouts.from_rows(rows), entropy=True, sum_pi_squared=True)
    logits = policy.model(torch.tensor([[1, 2]])).logits[0, -1].detach() / 0.5
    for row, kept in enumerate(lists):
        kept = kept or list(range(len(logits)))
        p = logits[kept].softmax(0)
        want = p[kept.index(4)].log(), -(p * p.log()).sum(), p.square().sum()
        got = scores.log_probs[row][0], scores.entropy[row][0], scores.sum_pi_squared[row][0]
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("kind", "path"), [(Sine, "own"), (Copying, "whole")])
@pytest.mark.parametrize("layout", ["tree", "rows"])
def test_a_models_own_head(kind, path, layout):
    learner = tiny_learner(kind(tiny_model().config), layout=layout, max_tokens=20)
    assert learner.policy.traits.head.path == path
    assert_matches_reference(learner, BATCH, LOSS)


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_an_adapter_on_a_capped_head():
    model = tiny_model("gemma2", vocab_size=400, final_logit_softcapping=2.0, tie_word_embeddings=False)
    lora = peft.LoraConfig(r=2, target_modules=["lm_head", "v_proj"], init_lora_weights=False)
    assert_matches_reference(sw.Learner(sw.load_policy(model, precision="fp32", lora=lora)), BATCH, LOSS)


def test_the_kl_from_an_equal_reference_is_0(policy):
    batch = BATCH.with_columns(ref_log_probs=sw.Learner(policy.reference()).score(BATCH).log_probs)
    assert sw.Learner(policy).forward_backward(batch, L.KL("abs"))["loss"] < 1e-6


def test_an_id_outside_the_vocabulary_is_refused():
    rows = [{"prompt": [1], "response": [4], "sampling_mask": [[4, last]]} for last in (VOCABULARY - 1, VOCABULARY)]
    with pytest.raises(ValueError, match="Row 1: `sampling_mask` holds id 37, outside the policy's vocabulary"):
        tiny_learner().score(sw.Rollouts.from_rows(rows))


def test_from_verl_keeps_masks():
    data = {"prompts": torch.tensor([[1]]), "responses": torch.tensor([[4, 5, 0]]), "sampling_mask": [[[4, 6], []]]}
    batch = sw.Rollouts.from_verl(data | {"attention_mask": torch.tensor([[1, 1, 1, 0]])}, temperature=1.0)
    assert batch["sampling_mask"] == [[[4, 6], []]]


def wide_model():
    return tiny_model(vocab_size=400)


@pytest.mark.parametrize("team", [1, 2])
def test_several_ranks(team):
    settings = {"learner": {"max_tokens": 16}, "parallel": {"sequence_parallel": team}}
    assert_as_one_process(2, Program(ROWS, LOSS, model=wide_model, updates=1, **settings))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
@on_stand_in()
def test_on_a_device(precision, tolerance):
    for model in (tiny_model(), wide_model()):
        learner = tiny_learner(model, precision=precision, max_tokens=30)
        learner.forward_backward(BATCH, L.SFT())
        assert relative_error(learner.gradients(), reference_result(learner.policy, BATCH, L.SFT())[1]) < tolerance


@on_stand_in()
def test_masks_add_no_wait_for_the_device():
    learner = tiny_learner(wide_model(), max_tokens=30)

    def waits(batch):
        learner.forward_backward(batch, L.SFT())  # kernels are checked at their first use
        with measure() as usage:
            learner.forward_backward(batch, L.SFT())
        return usage.waits

    assert waits(BATCH) == waits(BATCH.select("temperature"))


@pytest.mark.parametrize(
    ("backbone", "decoding"), [("module", "parallel"), ("module", "autoregressive"), ("smolvlm", "parallel")]
)
def test_a_robots_masks_hold_token_ids(backbone, decoding):
    learner, batch = sw.Learner(robot(backbone, decoding)), as_rollouts(trajectories(decoding), decoding)[:1]
    (response,) = batch["response"]
    pair = [response[0], FIRST_ID + (response[0] == FIRST_ID)]
    either = sw.Rollouts.concat(batch.with_columns(response=[[token, *response[1:]]]) for token in pair)
    want = torch.stack([row[0] for row in learner.score(either).log_probs]).log_softmax(0)[0]
    rest = [[]] * (len(response) - 1)
    (got,) = learner.score(batch.with_columns(sampling_mask=[[pair, *rest]])).log_probs
    torch.testing.assert_close(got[0], want)
    with pytest.raises(ValueError, match="Row 0: `sampling_mask` holds id 9999, outside"):
        learner.score(batch.with_columns(sampling_mask=[[[*pair, 9999], *rest]]))

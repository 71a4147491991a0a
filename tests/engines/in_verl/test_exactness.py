"""sapwood against verl's own FSDP2 engine, both in verl's `TrainingWorker`, in fp32."""

import os
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
from verl.trainer.ppo.core_algos import register_policy_loss
from verl.utils import tensordict_utils as tu
from verl.workers.utils.losses import sft_loss

import sapwood as sw
from tests.engines.in_verl import workers
from tests.engines.in_verl.workers import make_rows
from tests.support.models import reference_result, relative_error, tree_nodes
from tests.support.ranks import on_ranks
from tests.support.vision import image_prompt

TOLERANCE = 1e-4
AGGREGATIONS = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
WITH_KL_AND_ENTROPY = {"use_kl_loss": True, "kl_loss_coef": 0.1, "entropy_coeff": 0.05}
one_and_two_ranks = pytest.mark.parametrize("n_ranks", [1, 2])
worker_for = cache(workers.new_worker)  # its learning rate is 0, so it serves many tests


def run(strategy, folder, role, settings, loss, rows, request):
    """On a rank. `loss` is a function, or the settings of verl's own."""
    worker = worker_for(strategy, folder, role, **settings)
    worker.set_loss_fn(loss if callable(loss) else workers.loss_of(folder, role, **loss))
    torch.manual_seed(0)  # `clip_cov` draws
    scores = workers.scores(worker, rows, **request)
    return scores, *workers.update_with_gradients(worker, rows, **request)


def run_with_passes_of_its_own_choice(*arguments):
    with patch.dict(os.environ, SAPWOOD_MAX_TOKENS=""):
        return run(*arguments)


def assert_same(ours, theirs):
    (scores, metrics, gradients), (their_scores, their_metrics, their_gradients) = ours, theirs
    torch.testing.assert_close(scores, their_scores, atol=TOLERANCE, rtol=0)
    verls_own = {name: value for name, value in metrics.items() if not name.startswith("sapwood/")}
    assert verls_own == pytest.approx(their_metrics, rel=TOLERANCE, abs=TOLERANCE / 100)
    assert their_metrics["grad_norm"] > 0
    assert relative_error(gradients, their_gradients) < TOLERANCE


def compare(n_ranks, folder, role="actor", settings=None, loss=WITH_KL_AND_ENTROPY, rows=None, runner=run, **request):
    """Returns sapwood's metrics."""
    arguments = folder, role, settings or {}, loss, rows or make_rows(), request
    ours, theirs = (on_ranks(n_ranks, runner, strategy, *arguments) for strategy in ("sapwood", "fsdp2"))
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)
    return ours[0][1]


@one_and_two_ranks
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("mode", ["vanilla", "gspo", "cispo"])
def test_policy_losses(n_ranks, mode, aggregation, folders):
    loss = WITH_KL_AND_ENTROPY | {"policy_loss.loss_mode": mode, "loss_agg_mode": aggregation}
    compare(n_ranks, folders["llama"], loss=loss)


@pytest.mark.parametrize(
    "loss",
    [{"policy_loss.loss_mode": mode} for mode in ("sapo", "gpg", "dppo_tv", "dppo_kl", "geo_mean")]
    + [
        {"policy_loss.loss_mode": "dro", "policy_loss.dro_beta": 0.1},
        {"policy_loss.loss_mode": "kl_cov", "policy_loss.kl_cov_ratio": 0.2},
        {"policy_loss.loss_mode": "clip_cov", "policy_loss.clip_cov_ratio": 0.1, "policy_loss.clip_cov_lb": 0.0},
        {"loss_agg_mode": "seq-mean-token-sum-norm", "loss_scale_factor": 7},
    ],
    ids=lambda loss: next(iter(loss.values())),
)
def test_verls_other_losses_even_those_that_depend_on_its_micro_batches(loss, folders):
    compare(2, folders["llama"], loss=loss, calculate_entropy=False)


def mean_of_the_micro_batch(model_output, data, dp_group):
    """A user's loss, which reads a column that is no tensor, and talks to the other ranks."""
    size = torch.tensor(float(len(set(tu.get(data, "uid")))))
    torch.distributed.all_reduce(size, group=dp_group)
    log_probs = model_output["log_probs"].unbind()
    firsts = [
        row[len(prompt) - 1] * mask[0]
        for row, prompt, mask in zip(log_probs, data["prompts"].unbind(), data["response_mask"].unbind(), strict=True)
    ]
    return size * torch.stack(firsts).mean().square(), {"size": size.item()}


def test_a_loss_that_declares_nothing(folders):
    compare(2, folders["llama"], loss=mean_of_the_micro_batch)


def forward_passes(folder, declared):
    """How often a registered policy loss makes the engine score the rows before its backward pass."""

    @register_policy_loss("users_own")
    def policy_loss(log_prob, advantages, response_mask, **_):
        return -(log_prob * advantages * response_mask).sum(), {}

    policy_loss.adds_over_rows = declared
    worker = worker_for("sapwood", folder, "actor")
    counts = []
    for mode in ("users_own", "vanilla"):
        worker.set_loss_fn(workers.loss_of(folder, **{"policy_loss.loss_mode": mode}))
        with patch.object(worker.engine.learner, "score", wraps=worker.engine.learner.score) as score:
            workers.update(worker, make_rows())
        counts.append(score.call_count)
    return counts


def test_only_a_loss_that_may_not_add_over_rows_costs_another_pass(folders):
    assert on_ranks(1, forward_passes, folders["llama"], False) == [[1, 0]]
    assert on_ranks(1, forward_passes, folders["llama"], True) == [[0, 0]]


def test_a_loss_of_sapwoods(folders):
    loss = sw.losses.PPO(dual_clip=3.0) - 0.1 * sw.losses.Entropy() + sw.losses.KL(aggregate="seq-mean-token-mean")
    compare(2, folders["llama"], loss=sw.integrations.verl.loss_function(loss))


@one_and_two_ranks
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_the_critic(n_ranks, aggregation, folders):
    compare(n_ranks, folders["critic"], "critic", loss={"loss_agg_mode": aggregation})


@one_and_two_ranks
def test_lora(n_ranks, folders):
    settings = {"model.lora_rank": 4, "model.lora_adapter_path": str(folders["adapter"])}
    compare(n_ranks, folders["llama"], settings=settings)


def reference_scores(strategy, folder, role, settings, request):
    return workers.scores(workers.new_worker(strategy, folder, role, **settings), make_rows(), **request)


def base_then_update(strategy, folder, settings):
    """In verl's order: the reference's scores come before the first update."""
    worker = workers.new_worker(strategy, folder, **settings)
    return workers.scores(worker, make_rows(), no_lora_adapter=True), *workers.update_with_gradients(
        worker, make_rows()
    )


@one_and_two_ranks
def test_the_reference_alone_and_as_the_base_under_an_adapter(n_ranks, folders):
    lora = {"model.lora_rank": 4, "model.lora_adapter_path": str(folders["adapter"])}
    plain = on_ranks(n_ranks, reference_scores, "fsdp2", folders["llama"], "actor", {}, {})
    alone = on_ranks(n_ranks, reference_scores, "sapwood", folders["llama"], "ref", {}, {})
    torch.testing.assert_close(alone, plain, atol=TOLERANCE, rtol=0)
    ours = on_ranks(n_ranks, base_then_update, "sapwood", folders["llama"], lora)
    theirs = on_ranks(n_ranks, run, "fsdp2", folders["llama"], "actor", lora, {}, make_rows(), {})
    for own, base, (_, *update) in zip(ours, plain, theirs, strict=True):
        assert_same(own, (base, *update))


def rows_with_images(family):
    return make_rows(prompts=[image_prompt(family, sizes, seed) for seed, sizes in enumerate(([1], [2], [1]))])


@one_and_two_ranks
def test_images(n_ranks, folders):
    metrics = compare(n_ranks, folders["llava"], rows=rows_with_images("llava"), max_token_len_per_gpu=64)
    assert metrics["sapwood/tokens_saved"] > metrics["sapwood/tokens_computed"]


def qwen_gradients(folder, rows):
    worker = workers.new_worker("sapwood", folder)
    worker.set_loss_fn(sw.integrations.verl.loss_function(sw.losses.PPO()))
    batch = workers.make_batch(rows, len(rows), num_mini_batch=1)
    _, want = reference_result(worker.engine.learner.policy, sw.Rollouts.from_verl(batch), sw.losses.PPO())
    axes = [row.expand(4, -1) for row in batch["position_ids"].unbind()]
    batch["position_ids"] = tu.nested_tensor_from_tensor_list(axes, ragged_idx=2)
    worker.engine.forward_backward_batch(batch, worker.loss_fn)
    return worker.engine.learner.gradients(), want


def test_images_with_positions_on_several_axes(folders):
    """verl's own engine needs flash attention for these, so they are compared with the plain reference."""
    rows = rows_with_images("qwen2_5_vl")
    for row in rows:
        row["media"].pop("mm_token_type_ids", None)  # as verl's agent loop does
    ((got, want),) = on_ranks(1, qwen_gradients, folders["qwen2_5_vl"], rows)
    assert relative_error(got, want) < TOLERANCE


@pytest.mark.parametrize(
    ("model", "settings", "request_"),
    [
        ("experts", {}, {}),
        ("tied", {"model.enable_gradient_checkpointing": True}, {}),
        ("llama", {"engine.fsdp_size": 1}, {}),
        ("llama", {"model.override_config.rms_norm_eps": 0.1, "model.override_config.pad_token_id": 4}, {}),
        ("llama", {}, {"padded": True}),
        ("llama", {}, {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}),
        ("llama", {}, {"calculate_sum_pi_squared": True}),
    ],
    ids=["experts", "checkpointing", "replicas", "overrides", "padded", "fixed micro-batches", "sum_pi_squared"],
)
def test_other_models_and_settings(model, settings, request_, folders):
    compare(2, folders[model], settings=settings, **request_)


@pytest.mark.parametrize(
    ("mode", "n_pairs", "runner"),
    [("vanilla", 1, run), ("geo_mean", 1, run), ("vanilla", 2, run_with_passes_of_its_own_choice)],
)
def test_sequence_parallel(mode, n_pairs, runner, folders):
    """verl's own needs flash attention. Two such ranks are one rank with twice the tokens in a micro-batch."""
    loss, rows = WITH_KL_AND_ENTROPY | {"policy_loss.loss_mode": mode}, make_rows()
    halves = {"max_token_len_per_gpu": workers.MICRO_BATCH_TOKENS // 2}
    settings = {"engine.ulysses_sequence_parallel_size": 2}
    ours = on_ranks(2 * n_pairs, runner, "sapwood", folders["llama"], "actor", settings, loss, rows, halves)
    theirs = on_ranks(n_pairs, run, "fsdp2", folders["llama"], "actor", {}, loss, rows, {})
    for first, second, wanted in zip(ours[::2], ours[1::2], theirs, strict=True):
        assert_same(first, wanted)
        assert second[:2] == (None, {})


def test_rows_that_verl_rejects_still_count_in_its_means(folders):
    """Its rollout correction clears `response_mask`, and leaves `loss_mask`. Here, all of one rank's rows go."""
    rows = [row | {"loss_mask": row["response_mask"]} for row in make_rows()]
    for row in rows[5:]:
        row["response_mask"] = [0] * len(row["responses"])
    for row in rows:
        row["rollout_is_weights"] = [abs(value) for value in row["values"]]
    compare(2, folders["llama"], rows=rows)


def supervised(strategy, folder):
    worker = worker_for(strategy, folder, "actor")
    batch = workers.make_batch(workers.own_rows(worker, make_rows()), 12, calculate_entropy=False)
    pairs = zip(batch["prompts"].unbind(), batch["loss_mask"].unbind(), strict=True)
    batch["loss_mask"] = tu.nested_tensor_from_tensor_list([torch.cat([0 * prompt, mask]) for prompt, mask in pairs])
    batch = batch.exclude("prompts", "responses", "response_mask")
    with worker.engine.train_mode():
        output = worker.engine.forward_backward_batch(batch, partial(sft_loss, config=None))
        return sum(output["loss"]), workers.gradients_of(worker.engine)


def test_the_batches_of_verls_supervised_trainer(folders):
    (ours, _), (theirs, _) = (on_ranks(2, supervised, strategy, folders["llama"]) for strategy in ("sapwood", "fsdp2"))
    assert ours[0] == pytest.approx(theirs[0], rel=TOLERANCE)
    assert relative_error(ours[1], theirs[1]) < TOLERANCE


def test_groups_that_verl_splits_over_ranks_are_shared_all_the_same(folders):
    prompts = [([first] + [7] * 20, None) for first in (8, 9)]
    rows = make_rows(prompts=prompts)  # each rank gets half of each group
    metrics = compare(2, folders["llama"], rows=rows, runner=run_with_passes_of_its_own_choice)
    in_tree = tree_nodes([{"prompt": row["prompts"], "response": row["responses"]} for row in rows])
    in_rows = sum(len(row["prompts"]) + len(row["responses"]) for row in rows)
    assert metrics["sapwood/tokens_computed"] <= in_tree
    assert metrics["sapwood/tokens_computed"] + metrics["sapwood/tokens_saved"] == in_rows

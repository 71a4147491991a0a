"""What verl does with an engine between updates: schedules, weights for vLLM, checkpoints."""

import json
from unittest.mock import patch

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from verl.workers.engine_workers_tinker import TinkerTrainingWorker

from tests.engines.in_verl import workers
from tests.engines.in_verl.workers import make_rows
from tests.support.models import relative_error
from tests.support.ranks import Group, on_ranks

SCHEDULE = {"optim.lr": 1e-2, "optim.lr_scheduler_type": "cosine", "optim.lr_warmup_steps": 2}
SCHEDULE |= {"optim.min_lr_ratio": 0.1, "optim.clip_grad": 0.5, "optim.weight_decay": 0.1, "optim.betas": [0.8, 0.9]}
OFFLOADED = {"engine.param_offload": True, "engine.optimizer_offload": True}
LORA = {"model.lora_rank": 4}


def train(strategy, folder, role, settings, steps, resume=None, save=None):
    """On a rank. Returns each step's metrics, and the weights."""
    torch.manual_seed(0 if resume is None else 1)  # a new adapter's first weights
    worker = workers.new_worker(strategy, folder, role, **settings)
    if resume is not None:
        worker.load_checkpoint(str(resume))
    metrics = [workers.update(worker, make_rows(step), n_mini_batches=2) for step in steps]
    if save is not None:
        worker.save_checkpoint(str(save), global_step=len(steps))
    return metrics, workers.weights_of(worker, base_sync_done=True)


@pytest.mark.parametrize("model", ["llama", "experts"])
def test_verls_optimiser_and_schedule_lead_to_the_weights_that_its_own_engine_sends(model, folders):
    # Adam with a tiny epsilon would blow the rounding of a gradient near 0 up to a whole step.
    settings = SCHEDULE | {"optim.override_optimizer_config": {"eps": 1e-3}}
    arguments = folders[model], "actor", settings, range(4)
    ((ours, weights), _), ((theirs, wanted), _) = (
        on_ranks(2, train, name, *arguments) for name in ("sapwood", "fsdp2")
    )
    assert [step["lr"] for step in ours] == [step["lr"] for step in theirs]
    assert [step["grad_norm"] for step in ours] == pytest.approx([step["grad_norm"] for step in theirs], rel=1e-4)
    start = load_file(folders[model] / "model.safetensors")
    changes = ({name: found[name] - start[name] for name in start | found} for found in (weights, wanted))
    assert relative_error(*changes) < 1e-3


def test_a_tied_head_is_not_sent(folders):
    ((_, weights),) = on_ranks(1, train, "sapwood", folders["tied"], "actor", {}, [])
    torch.testing.assert_close(weights, load_file(folders["tied"] / "model.safetensors"), rtol=0, atol=0)


def sent_with_lora(strategy, folder, settings):
    worker = workers.new_worker(strategy, folder, **settings)
    _, config = worker.engine.get_per_tensor_param(base_sync_done=True)
    return config, [workers.weights_of(worker, base_sync_done=done) for done in (False, True)]


def test_vllm_gets_the_base_and_then_the_adapter_as_from_verls_own_engine(folders):
    settings = LORA | {"model.lora_adapter_path": str(folders["adapter"])}
    ours, theirs = (on_ranks(2, sent_with_lora, name, folders["llama"], settings)[1] for name in ("sapwood", "fsdp2"))
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0)
    for key in ("peft_type", "task_type", "r", "lora_alpha", "target_modules", "lora_dropout", "bias"):
        assert ours[0][key] == theirs[0][key]


def test_vllm_gets_merged_weights_if_verl_asks_for_them(folders):
    settings = LORA | {"model.lora_adapter_path": str(folders["adapter"]), "model.lora.merge": True}
    config, (_, weights) = on_ranks(2, sent_with_lora, "sapwood", folders["llama"], settings)[0]
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folders["llama"]), folders["adapter"])
    assert config is None
    torch.testing.assert_close(weights, dict(model.merge_and_unload().state_dict()))


RESUMED = {
    "actor": ("llama", "actor", SCHEDULE | OFFLOADED),
    "critic": ("llama", "critic", SCHEDULE),
    "lora": ("llama", "actor", SCHEDULE | LORA),
}


def resume_all(folders, saved):
    return {
        name: train("sapwood", folders[model], role, settings, range(2, 4), resume=saved / name)
        for name, (model, role, settings) in RESUMED.items()
    }


@pytest.mark.parametrize("n_ranks", [1, 2])
def test_a_run_that_goes_on_in_new_processes_ends_with_the_weights_of_an_unbroken_one(n_ranks, folders, tmp_path):
    unbroken = {}
    for name, (model, role, settings) in RESUMED.items():
        arguments = "sapwood", folders[model], role, settings
        unbroken[name] = on_ranks(n_ranks, train, *arguments, range(4))[0]
        _, halfway = on_ranks(n_ranks, train, *arguments, range(2), None, tmp_path / name)[0]
        assert relative_error(halfway, unbroken[name][1]) > 1e-3
        assert (tmp_path / name / "huggingface" / "config.json").exists()
    with Group(n_ranks) as new_processes:
        resumed = new_processes.call(resume_all, folders, tmp_path)[0]
    for name, (metrics, weights) in unbroken.items():
        assert resumed[name][0] == metrics[2:]
        torch.testing.assert_close(resumed[name][1], weights, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
def test_hf_model_is_a_folder_that_transformers_loads(lora, folders, tmp_path):
    settings = SCHEDULE | lora | {"checkpoint.save_contents": ["hf_model"], "model.lora.merge": True}
    _, weights = on_ranks(2, train, "sapwood", folders["llama"], "actor", settings, range(2), None, tmp_path)[0]
    torch.testing.assert_close(
        dict(AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface").state_dict()), weights
    )
    assert not (tmp_path / "sapwood").exists()
    if lora:
        adapter = json.loads((tmp_path / "lora_adapter" / "adapter_config.json").read_text())
        assert adapter["base_model_name_or_path"] == str(folders["llama"])


def save_the_model_alone_three_times(folder, root):
    worker = workers.new_worker("sapwood", folder, **SCHEDULE | {"checkpoint.save_contents": ["model"]})
    for step in range(3):
        workers.update(worker, make_rows(step))
        worker.save_checkpoint(str(root / f"global_step_{step}" / "actor"), global_step=step, max_ckpt_to_keep=2)
    fresh = workers.new_worker("sapwood", folder, **SCHEDULE | {"checkpoint.load_contents": ["model"]})
    fresh.load_checkpoint(str(root / "global_step_2" / "actor"))
    assert not fresh.engine.optimizer.state
    torch.testing.assert_close(workers.weights_of(fresh), workers.weights_of(worker), rtol=0, atol=0)
    with pytest.raises(ValueError, match="the optimiser is absent"):
        workers.new_worker("sapwood", folder).load_checkpoint(str(root / "global_step_2" / "actor"))


def test_checkpoints_hold_what_verl_asks_for_and_old_ones_go(folders, tmp_path):
    on_ranks(2, save_the_model_alone_three_times, folders["llama"], tmp_path)
    assert sorted(path.parent.name for path in tmp_path.glob("*/actor")) == ["global_step_1", "global_step_2"]


def save_and_upload(folder, root):
    worker = workers.new_worker("sapwood", folder, **SCHEDULE)
    workers.update(worker, make_rows())
    worker.save_checkpoint(str(root / "local"), str(root / "remote" / "global_step_1" / "actor"))
    fresh = workers.new_worker("sapwood", folder, **SCHEDULE)
    fresh.load_checkpoint(str(root / "remote" / "global_step_1" / "actor"))
    assert fresh.engine.lr_scheduler.last_epoch == 1
    with patch("verl.utils.hdfs_io.copy", return_value=False), pytest.raises(OSError, match="default_hdfs_dir"):
        worker.save_checkpoint(str(root / "kept"), str(root / "remote" / "global_step_2" / "actor"))
    fresh.load_checkpoint(str(root / "kept"))


def test_a_checkpoint_is_copied_to_the_remote_folder_and_outlives_a_failed_copy(folders, tmp_path):
    on_ranks(2, save_and_upload, folders["llama"], tmp_path)


def accumulate(strategy, folder):
    worker = workers.new_worker(strategy, folder, kind=TinkerTrainingWorker)
    outputs = [worker.forward_backward(workers.make_batch(make_rows(seed), 12)) for seed in range(2)]
    gradients = workers.gradients_of(worker.engine)
    return gradients, worker.optimizer_step()["grad_norm"], outputs[1]["log_probs"].unbind()[0][13].item()


def test_verls_tinker_worker_adds_up_batches_before_it_steps(folders):
    (ours,), (theirs,) = (on_ranks(1, accumulate, name, folders["llama"]) for name in ("sapwood", "fsdp2"))
    assert relative_error(ours[0], theirs[0]) < 1e-4
    assert ours[1:] == pytest.approx(theirs[1:], rel=1e-4)


def critic_values(folder, settings, save=None):
    worker = workers.new_worker("sapwood", folder, "critic", **settings)
    if save is not None:
        workers.update(worker, make_rows())
        worker.save_checkpoint(str(save))
    return workers.scores(worker, make_rows())


def test_an_exported_critic_starts_a_new_run_with_its_head(folders, tmp_path):
    settings = {"optim.lr": 1e-2, "checkpoint.save_contents": ["hf_model"]}
    trained = on_ranks(1, critic_values, folders["llama"], settings, tmp_path)
    torch.testing.assert_close(on_ranks(1, critic_values, tmp_path / "huggingface", {}), trained)

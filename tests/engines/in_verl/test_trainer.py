"""verl's whole trainer, with Ray and vLLM, on sapwood's engine."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
from transformers import AutoModelForCausalLM

from tests.engines.in_verl.namespaces import loopback_only
from tests.support.models import relative_error, tiny_model
from tests.support.trainer import ROWS, tiny_tokenizer

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
THE_LINE = "actor_rollout_ref.actor.strategy=sapwood"
REWARD = """
def compute_score(solution_str, **_):
    return sum(map(str.isalpha, solution_str)) / 8
"""
PATIENCE = 600  # seconds; it only ends a hang


def write_project(folder):
    # vLLM's CPU backend takes no narrower heads.
    model = tiny_model(vocab_size=len(tiny_tokenizer()), hidden_size=64, head_dim=32)
    model.save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    columns = {"data_source": "letters", "reward_model": {"ground_truth": ""}, "extra_info": {"index": 0}}
    datasets.Dataset.from_list([row | columns for row in ROWS]).to_parquet(folder / "prompts.parquet")
    (folder / "reward.py").write_text(REWARD)
    # Without this file, Ray asks the metadata addresses of cloud providers where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return model


def train(folder, *more_flags):
    """Returns each step's metrics."""
    flags = [line for line in (HERE / "trainer_flags.txt").read_text().splitlines() if line and line[0] != "#"]
    # The paths of Ray's sockets must be short.
    with loopback_only() as inside, TemporaryDirectory() as sockets, (folder / "log").open("w") as log:
        environment = os.environ | {
            "HOME": str(folder),
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", ROOT, HERE.parent / "vllm_shim"])),
            "RAY_TMPDIR": sockets,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "DO_NOT_TRACK": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }
        del environment["VERL_ENGINE_DEVICE"], environment["SAPWOOD_MAX_TOKENS"]
        command = [*inside, sys.executable, "-m", "verl.trainer.main_ppo", THE_LINE, *flags, *more_flags]
        ended = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, timeout=PATIENCE)
    assert ended.returncode == 0, (folder / "log").read_text()[-6000:]
    return [json.loads(line)["data"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_three_steps_of_verls_trainer(tmp_path):
    start = write_project(tmp_path)
    steps = train(tmp_path)
    assert [step["training/global_step"] for step in steps] == [1, 2, 3]
    for step in steps:
        assert step["actor/grad_norm"] > 0
        assert step["actor/sapwood/tokens_saved"] > 0
        assert step["training/rollout_probs_diff_max"] < 1e-4  # so vLLM had each step's weights
    assert steps[-1]["actor/kl_loss"] > 1e-3  # while the reference stayed behind
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoints/global_step_3/actor/huggingface")
    assert relative_error(trained.state_dict(), start.state_dict()) > 1e-3


def test_ppo_with_a_critic_and_lora_goes_on_from_its_checkpoint(tmp_path):
    write_project(tmp_path)
    flags = [
        "algorithm.adv_estimator=gae",
        "algorithm.use_kl_in_reward=true",
        "actor_rollout_ref.model.lora_rank=8",
        "actor_rollout_ref.model.lora.merge=true",  # verl 0.9.1 cannot give vLLM 0.33 an adapter
        "critic.strategy=sapwood",
        "critic.model.path=model",
        "critic.ppo_mini_batch_size=2",
        "+critic.fsdp.mixed_precision.param_dtype=fp32",
    ]
    (first,) = train(tmp_path, *flags, "trainer.total_training_steps=1")
    (tmp_path / "metrics.jsonl").unlink()
    resumed = train(tmp_path, *flags)
    assert [step["training/global_step"] for step in resumed] == [2, 3]
    for step in (first, *resumed):
        assert min(step["actor/grad_norm"], step["critic/grad_norm"], step["critic/sapwood/tokens_saved"]) > 0
        assert step["training/rollout_probs_diff_max"] < 1e-4  # so vLLM had each step's weights
    assert (tmp_path / "checkpoints/global_step_3/actor/lora_adapter/adapter_model.safetensors").exists()
    # A new adapter changes nothing, so this shows that the saved one was loaded.
    assert abs(first["actor/reward_kl_penalty"]) < 1e-5 < 1e-3 < abs(resumed[0]["actor/reward_kl_penalty"])

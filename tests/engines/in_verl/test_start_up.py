"""How verl finds the engine, and what the engine refuses."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from verl.utils.config import omega_conf_to_dataclass

from tests.engines.in_verl import workers
from tests.engines.in_verl.workers import make_rows
from tests.support.models import tiny_learner
from tests.support.ranks import on_ranks
from tests.support.vision import IMAGE, image_prompt

ROOT = Path(__file__).parents[3]


def test_importing_verl_registers_the_engine_without_loading_the_learner():
    program = """
import sys, verl
from verl.workers.engine import EngineRegistry
print(*(EngineRegistry.get_engine_cls(kind, "sapwood").__module__ for kind in ("language_model", "value_model")))
print("sapwood.learner" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True, text=True)
    assert printed.stdout.split()[-3:] == [*["sapwood.integrations.verl_engine.plugin"] * 2, "False"]


@pytest.mark.parametrize("role", ["actor", "ref", "critic"])
def test_the_strategy_reaches_the_engines_settings(role, folders):
    """Their own check would refuse the name. verl sets it afterwards, and the reference's follows the actor's."""
    own, _ = workers.configure("sapwood", folders["llama"], role)
    assert omega_conf_to_dataclass(own).engine.strategy == "sapwood"


REFUSED = {
    "model.enable_activation_offload": True,
    "model.tiled_mlp.enabled": True,
    "model.use_liger": True,
    "model.mtp.enable": True,
    "model.lora.rank": 8,
    "model.lora.adapter_path": "adapter",
    "model.lora_adapter_path": "adapter",
    "model.override_config.attention_dropout": 0.1,
    "engine.forward_prefetch": True,
    "engine.reshard_after_forward": False,
    "engine.pad_to_length": True,
    "engine.full_determinism": True,
    "engine.wrap_policy": {"min_num_params": 1000},
    "engine.qat.enable": True,
    "engine.router_replay": {"mode": "R2"},
    "engine.mixed_precision.reduce_dtype": "bf16",
    "engine.model_dtype": "bf16",
    "checkpoint.async_save": True,
    "checkpoint.save_contents": ["optimizer"],
    "checkpoint.load_contents": ["model", "weights"],
}


def refusal(folder, settings):
    with pytest.raises(ValueError) as raised:
        workers.new_worker("sapwood", folder, **settings)
    return str(raised.value)


def test_all_that_cannot_be_honoured_is_named_at_once_and_in_the_manual(folders):
    (message,) = on_ranks(1, refusal, folders["llama"], REFUSED)
    names = [re.sub(r"^(model|engine)\.", "", key) for key in REFUSED]
    assert [name for name in names if f"- `{name}" not in message] == []
    assert [name for name in names if f"`{name}" not in (ROOT / "docs" / "verl.md").read_text()] == []


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"engine.ulysses_sequence_parallel_size": 3}, "ulysses_sequence_parallel_size"),
        ({"engine.fsdp_size": 0}, "fsdp_size"),
        ({"engine.mixed_precision.param_dtype": "fp8"}, "param_dtype"),
    ],
)
def test_impossible_values_are_named(settings, name, folders):
    assert all(f"`{name}`" in message for message in on_ranks(2, refusal, folders["llama"], settings))


def tokens_in_a_pass(folder, fixed, request):
    with patch.dict(os.environ, SAPWOOD_MAX_TOKENS=fixed):
        worker = workers.new_worker("sapwood", folder)
        workers.update(worker, make_rows(), **request)
    return worker.engine.learner.max_tokens


def test_a_pass_fits_the_device_or_verls_micro_batch_unless_its_size_is_fixed(folders):
    fitting, large = tiny_learner().max_tokens, {"max_token_len_per_gpu": 5000}
    for fixed, request, wanted in [("", {}, fitting), ("", large, 5000), ("7", large, 7)]:
        assert on_ranks(2, tokens_in_a_pass, folders["llama"], fixed, request) == [wanted] * 2
    with pytest.raises(AssertionError, match="`SAPWOOD_MAX_TOKENS` must be a whole number"):
        on_ranks(1, tokens_in_a_pass, folders["llama"], "8k", {})


def refuse_requests(folders, empty_folder):
    worker, rows = workers.new_worker("sapwood", folders["llama"]), make_rows()
    with pytest.raises(ValueError, match="distillation_use_topk"):
        workers.update(worker, rows, distillation_use_topk=True)
    with pytest.raises(ValueError, match="delta_sharded"):
        worker.engine.prime_delta_snapshots()
    with pytest.raises(ValueError, match="hdfs_path"):
        worker.load_checkpoint(str(empty_folder), "elsewhere")
    with pytest.raises(ValueError, match="no checkpoint of sapwood's engine"):
        worker.load_checkpoint(str(empty_folder))

    batch = workers.make_batch(workers.own_rows(worker, rows), len(rows))
    batch["position_ids"].values()[0] += torch.distributed.get_rank()  # the other rank must not be left waiting
    with pytest.raises(ValueError, match=r"Row 0: .* `position_ids`"):
        worker.infer_batch(batch)
    assert workers.update(worker, rows)["grad_norm"] > 0

    worker.set_loss_fn(workers.loss_of(folders["llama"], freeze_vision_tower=True))
    with pytest.raises(ValueError, match="freeze_vision_tower"):
        workers.update(worker, rows)

    # A tool's image, which lies in the response.
    _, media = image_prompt("llava", [1], 0)
    row = rows[0] | {"responses": [3, *[IMAGE] * 16, 4], "response_mask": [1, *[0] * 16, 1], "media": media}
    with pytest.raises(ValueError, match="placeholder tokens"):
        workers.scores(workers.new_worker("sapwood", folders["llava"]), [row, row])


def test_what_verl_asks_for_only_later_is_refused_then(folders, tmp_path):
    on_ranks(2, refuse_requests, folders, tmp_path)

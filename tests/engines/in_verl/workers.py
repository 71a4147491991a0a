"""verl's `TrainingWorker`, made from verl's own command line, and batches as its trainer gives them.

The worker needs no Ray cluster. All but `make_rows` run on a rank that `on_ranks` has started.
"""

import copy
import os
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from transformers import AutoModelForTokenClassification
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import reduce_metrics
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss, value_loss

from tests.support.models import VOCABULARY

MICRO_BATCH_TOKENS = 48
# Where verl's configuration keeps each role's settings, those of its model and those of its engine.
PLACES = {
    "actor": ("actor_rollout_ref.actor", "actor_rollout_ref.model", "actor_rollout_ref.actor.fsdp_config"),
    "ref": ("actor_rollout_ref.ref", "actor_rollout_ref.model", "actor_rollout_ref.ref.fsdp_config"),
    "critic": ("critic", "critic.model", "critic.fsdp"),
}


@cache
def _defaults(*command_line):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(command_line))


def configure(strategy, folder, role="actor", **settings):
    """The role's settings and its model's. Keys of `settings` begin with `model.`, `engine.` or the role's own key."""
    config = copy.deepcopy(_defaults(f"actor_rollout_ref.actor.strategy={strategy}", f"critic.strategy={strategy}"))
    OmegaConf.set_struct(config, False)
    own, model, engine = PLACES[role]
    common = {"model.path": str(folder), "model.load_tokenizer": False, "use_dynamic_bsz": True}
    common |= {"model.override_config.attn_implementation": "sdpa", "model.enable_gradient_checkpointing": False}
    common |= {"engine.mixed_precision.param_dtype": "fp32", "engine.use_torch_compile": False}
    if role == "ref":  # verl's outer worker renames these
        for key in [key for key in config.actor_rollout_ref.ref if key.startswith("log_prob_")]:
            del config.actor_rollout_ref.ref[key]
    else:
        common |= {"optim.lr": 0.0, "optim.total_training_steps": 10}
    for key, value in (common | settings).items():
        section, _, rest = key.partition(".")
        path = {"model": f"{model}.{rest}", "engine": f"{engine}.{rest}"}.get(section, f"{own}.{key}")
        OmegaConf.update(config, path, value)
    return OmegaConf.select(config, own), OmegaConf.select(config, model)


def new_worker(strategy, folder, role="actor", kind=TrainingWorker, **settings):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # unused, as the ranks have joined already
    own, model = map(omega_conf_to_dataclass, configure(strategy, folder, role, **settings))
    model_type = "value_model" if role == "critic" else "language_model"
    worker = kind(
        TrainingWorkerConfig(
            model_type=model_type,
            model_config=model,
            engine_config=own.engine,
            optimizer_config=own.optim,
            checkpoint_config=own.checkpoint,
        )
    )
    # verl's own critic insists on flash attention.
    load = AutoModelForTokenClassification.from_pretrained
    with patch.object(
        AutoModelForTokenClassification,
        "from_pretrained",
        lambda **given: load(**given | {"attn_implementation": "sdpa"}),
    ):
        worker.reset()
    worker.set_loss_fn(partial(value_loss if role == "critic" else ppo_loss, config=own))
    return worker


def loss_of(folder, role="actor", **settings):
    own, _ = configure("fsdp2", folder, role, **settings)
    return partial(value_loss if role == "critic" else ppo_loss, config=omega_conf_to_dataclass(own))


def make_rows(seed=0, prompts=None):
    """Twelve rows, with each group spread over the batch. Some tokens are masked, and the last row is padding."""
    rng = np.random.default_rng(seed)
    prompts = prompts or [(rng.integers(3, VOCABULARY - 3, size=size).tolist(), None) for size in (14, 9, 11)]
    rows = []
    for number in range(12):
        prompt, media = prompts[number % len(prompts)]
        size = int(rng.integers(2, 9))
        mask = [1, *(rng.random(size - 1) < 0.8).astype(int).tolist()] if number < 11 else [0] * size
        row = {"prompts": prompt, "responses": rng.integers(3, 6, size=size).tolist(), "response_mask": mask}
        row |= {name: (rng.normal(size=size) - 4).tolist() for name in ("old_log_probs", "ref_log_prob")}
        row |= {name: rng.normal(size=size).tolist() for name in ("advantages", "values", "returns")}
        rows.append(row | {"media": media})
    return rows


def own_rows(worker, rows):
    share = len(rows) // worker.engine.get_data_parallel_size()
    return rows[worker.engine.get_data_parallel_rank() * share :][:share]


def make_batch(rows, n_rows, padded=False, **settings):
    """Jagged, as verl's trainer makes it, or `padded` but for the model's inputs, as its older trainer does."""
    columns = {name: [torch.tensor(row[name]) for row in rows] for name in rows[0] if name != "media"}
    columns.setdefault("loss_mask", columns["response_mask"])
    inputs = {"input_ids": [torch.tensor(row["prompts"] + row["responses"]) for row in rows]}
    inputs["position_ids"] = [torch.arange(len(ids)) for ids in inputs["input_ids"]]
    jagged = inputs if padded else columns | inputs
    tensors = {name: torch.nested.as_nested_tensor(parts, layout=torch.jagged) for name, parts in jagged.items()}
    if padded:
        tensors |= {name: pad(parts, left=name == "prompts") for name, parts in columns.items()}
        tensors["attention_mask"] = torch.cat([tensors["prompts"], tensors["responses"]], dim=1).ne(0).long()
    tensors["uid"] = [str(row["prompts"]) for row in rows]
    if any(row["media"] for row in rows):
        tensors["multi_modal_inputs"] = [row["media"] or {} for row in rows]
    common = {"temperature": 0.8, "global_batch_size": n_rows, "calculate_entropy": True}
    common |= {"use_dynamic_bsz": True, "max_token_len_per_gpu": MICRO_BATCH_TOKENS}
    return tu.get_tensordict(tensors, common | settings)


def pad(parts, left):
    sides = [(16 - len(part), 0) if left else (0, 16 - len(part)) for part in parts]
    return torch.stack(list(map(torch.nn.functional.pad, parts, sides)))


def scores(worker, rows, **settings):
    """Each output at the scored tokens of this rank's rows."""
    own = own_rows(worker, rows)
    output = worker.infer_batch(make_batch(own, len(rows), compute_loss=False, **settings))
    if output is None:
        return None

    def scored(row, values):
        assert len(values) == len(row["prompts"]) + len(row["responses"])
        return values[len(row["prompts"]) - 1 : -1][torch.tensor(row["response_mask"]).bool()]

    names = set(output.keys()) - {"metrics"}
    return {name: torch.cat(list(map(scored, own, output[name].unbind()))) for name in names}


def update(worker, rows, n_mini_batches=1, **settings):
    """The metrics as verl's trainer logs them, but for those of time and memory."""
    batch = make_batch(own_rows(worker, rows), len(rows) // n_mini_batches, num_mini_batch=n_mini_batches, **settings)
    output = worker.train_mini_batch(batch)
    metrics = {} if output is None else reduce_metrics(tu.get(output, "metrics"))
    return {name: float(value) for name, value in metrics.items() if not name.startswith(("perf/", "mfu"))}


def gradients_of(engine):
    """Whole, by sapwood's names."""
    if hasattr(engine, "learner"):
        return engine.learner.gradients()
    learning = {name: weight for name, weight in engine.module.named_parameters() if weight.requires_grad}
    found = {}
    for name, weight in learning.items():
        gradient = torch.zeros(weight.shape) if weight.grad is None else weight.grad.full_tensor().clone()
        found[name.removeprefix("base_model.model.").replace("score.", "value_head.")] = gradient
    return found


def update_with_gradients(worker, rows, **settings):
    gradients, step = {}, worker.engine.optimizer_step
    with patch.object(worker.engine, "optimizer_step", lambda: gradients.update(gradients_of(worker.engine)) or step()):
        return update(worker, rows, **settings), gradients


def weights_of(worker, **settings):
    weights, _ = worker.engine.get_per_tensor_param(**settings)
    return {name: weight.detach().clone() for name, weight in weights}

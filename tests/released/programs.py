"""What a user of version 0.1.0 ran. That version made the fixtures with it, and today's code goes on with it."""

import math
from pathlib import Path

import peft
import torch

import sapwood as sw

FIXTURES = Path(__file__).parents[1] / "fixtures" / "released-0.1.0"
LOSS = sw.losses.PPO() + 0.1 * sw.losses.KL()
EXTRA = {"epoch": 3, "note": "étape"}
#: The settings of each run, over those of project/config.toml.
RUNS = {"scripted": {"sampling.sampler": "parts.py:Scripted"}, "sampled": {}}


def text_rows():
    return [
        {
            "prompt": [1, 5, 6, 7 + number // 2],
            "response": [10 + number, 11, 20 - number, 2],
            "mask": [1, number % 2, 1, 1],
            "group": f"question {number // 2}",
            "reward": number / 3,
            "advantages": [1.0, -0.5, 0.25][number % 3],
            "temperature": 0.7,
            "old_log_probs": [-3.1, -3.2, -3.3, -3.4],
            "ref_log_probs": [-3.4, -3.3, -3.2, -3.1],
            "source": {"id": "007", "tags": ["ü", None, number]},
        }
        for number in range(8)
    ]


def media_rows():
    pixels = torch.arange(24).view(1, 3, 2, 4) / 8
    shared = {"pixel_values": pixels.bfloat16(), "mm_token_type_ids": torch.tensor([[0, 1]])}
    row = {"prompt": [1, 4], "response": [8, 9], "mask": [1, 0], "rollout_log_probs": [-1.5, -math.inf]}
    return [
        row | {"media": media, "episode": 2**61, "step": step, "truncated": True, "judge": "kept"}
        for step, media in enumerate([shared, {"pixel_values": pixels}, shared])
    ]


def make_learner(project, kind):
    lora = peft.LoraConfig(r=2, target_modules="all-linear") if kind == "lora" else None
    return sw.Learner(
        sw.load_policy(project / "model", precision="fp32", device="cpu", lora=lora),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
    )


def go_on(learner, batch):
    """Finishes the step that the checkpoint was saved in, and updates again. Returns the metrics of each call."""
    return [
        learner.forward_backward(batch[4:], LOSS),
        learner.optim_step(),
        learner.update(batch, LOSS, minibatches=2),
    ]


def weights(learner):
    return {name: parameter.detach() for name, parameter in learner.policy.trainable()}


def train(project, name, resume):
    return sw.train(project / "config.toml", out=project / name, resume=resume, **RUNS[name])

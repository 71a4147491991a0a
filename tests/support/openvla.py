"""The tiny OpenVLA checkpoint, what the original code recorded from it, and the model written out from its weights."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import sapwood as sw

FOLDER = Path(__file__).parents[1] / "fixtures" / "openvla"
CHECKPOINT = FOLDER / "checkpoint"
FIRST_ID = 31744
TOKENS = {"parallel": 56, "autoregressive": 7}


@cache
def recorded(name):
    files = {"parallel": "oft_libero", "autoregressive": "openvla", "causal": "oft_without_fork", "inputs": "inputs"}
    return load_file(FOLDER / f"{files[name]}.safetensors")


def openvla(decoding, folder=CHECKPOINT, *, settings=None, **keywords):
    actions = sw.ActionTokens(FIRST_ID, decoding=decoding, **settings or {})
    return sw.load_policy(folder, actions=actions, **{"precision": "fp32", "device": "cpu"} | keywords)


def prompt(number):
    return recorded("inputs")[f"prompt.{number}"].tolist()


def frames(*numbers):
    return [recorded("inputs")["frames"][number].numpy() for number in numbers]


def pixels(*numbers):
    """[1, 6 * cameras, 224, 224], as the original processor makes it of these frames."""
    towers = json.loads((CHECKPOINT / "preprocessor_config.json").read_text())["tvf_normalize_params"]
    parts = []
    for frame in frames(*numbers):
        image = torch.tensor(np.array(Image.fromarray(frame).resize((224, 224), Image.BICUBIC))) / 255
        parts += [(image - torch.tensor(tower["mean"])) / torch.tensor(tower["std"]) for tower in towers]
    return torch.cat(parts, -1).permute(2, 0, 1)[None]


def their_batch(decoding):
    """The recorded update's batch, as SimpleVLA-RL's actor took it."""
    names = ("responses", "input_ids", "attention_mask", "finish_step", "old_log_probs", "advantages")
    data = {name: recorded(decoding)[f"update.{name}"] for name in names}
    seen = recorded(decoding)["update.frames"].tolist()
    return data | {"pixel_values": torch.stack([torch.cat([pixels(*call) for call in episode]) for episode in seen])}


def stored_weights(folder=CHECKPOINT):
    return {name: x for path in folder.glob("model*.safetensors") for name, x in load_file(path).items()}


def with_tokenizer(folder):
    """A copy of the checkpoint with a tokenizer that gives Llama's ids for the words of the first recorded prompt."""
    shutil.copytree(CHECKPOINT, folder)
    words = [
        "In",
        ":",
        "What",
        "action",
        "should",
        "the",
        "robot",
        "take",
        "to",
        "pick",
        "up",
        "the",
        "cube",
        "?",
        "\n",
    ]
    vocabulary = {"<unk>": 0} | dict(zip([*words, "Out"], prompt(0)[1:], strict=False))
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    steps = [pre_tokenizers.Split(" ", "removed"), *(pre_tokenizers.Split(mark, "isolated") for mark in ":?\n")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def plain_weights():
    weights = stored_weights()
    state = torch.load(CHECKPOINT / "proprio_projector--0_checkpoint.pt", weights_only=True)
    weights |= {name.replace("module.", "proprio_projector."): x for name, x in state.items()}
    return {name: x.float().requires_grad_() for name, x in weights.items()}


def plain_oft_logits(weights, ids, pixel_values, state, count):
    """[count, 256] from the weights and transformers' Llama, with none of sapwood's code."""

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-6)

    def tower(name, image, blocks):
        x = F.conv2d(image, weights[f"{name}.patch_embed.proj.weight"], weights[f"{name}.patch_embed.proj.bias"], 14)
        x = x.flatten(1).T + weights[f"{name}.pos_embed"][0]
        if f"{name}.cls_token" in weights:
            x = torch.cat([weights[f"{name}.cls_token"][0], weights[f"{name}.reg_token"][0], x])
        for at in (f"{name}.blocks.{number}" for number in range(blocks)):
            q, k, v = linear(f"{at}.attn.qkv", norm(f"{at}.norm1", x)).view(len(x), 3, 16, -1).permute(1, 2, 0, 3)
            mixed = ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1).flatten(1)
            x = x + linear(f"{at}.attn.proj", mixed) * weights.get(f"{at}.ls1.scale_factor", 1)
            inner = F.gelu(linear(f"{at}.mlp.fc1", norm(f"{at}.norm2", x)))
            x = x + linear(f"{at}.mlp.fc2", inner) * weights.get(f"{at}.ls2.scale_factor", 1)
        return x[-256:]

    words = weights["language_model.model.embed_tokens.weight"]
    row = [words[ids[:1]]]
    for camera in pixel_values[0].split(6):
        both = (
            tower("vision_backbone.featurizer", camera[:3], 3),
            tower("vision_backbone.fused_featurizer", camera[3:], 2),
        )
        inner = F.gelu(linear("projector.fc2", F.gelu(linear("projector.fc1", torch.cat(both, 1)))))
        row.append(linear("projector.fc3", inner))
    if state is not None:
        row.append(linear("proprio_projector.fc2", F.gelu(linear("proprio_projector.fc1", state))))
    row = torch.cat([*row, words[ids[1:]], torch.zeros(count, 32), words[[2]]])[None]

    llama = LlamaForCausalLM(LlamaConfig(**json.loads((CHECKPOINT / "config.json").read_text())["text_config"]))
    own = {name.removeprefix("language_model."): x for name, x in weights.items() if name.startswith("language_model")}
    sees_all = torch.zeros(1, 1, row.shape[1], row.shape[1])
    inputs = {"inputs_embeds": row, "attention_mask": sees_all, "logits_to_keep": count + 2}
    return torch.func.functional_call(llama, own, (), inputs).logits[0, :count, FIRST_ID : FIRST_ID + 256]

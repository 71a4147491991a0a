"""Images through the real vLLM, for each way in which a family holds them."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

import sapwood as sw
from sapwood.sampling import VLLM
from tests.engines.vllm_servers import FOR_RL, serving
from tests.support.models import VOCABULARY
from tests.support.vision import CONFIGS, IMAGE, START, VIDEO, image_prompt
from tests.support.vllm import differences, learner_of

# vLLM does not start without a processor, though it never runs one here.
PROCESSORS = {
    "llava": {
        "processor_class": "LlavaProcessor",
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 16},
        "crop_size": 16,
    },
    "idefics3": {
        "processor_class": "Idefics3Processor",
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 16},
        "max_image_size": {"longest_edge": 16},
    },
    "qwen2_5_vl": {
        "processor_class": "Qwen2_5_VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 2,
        "size": {"shortest_edge": 16, "longest_edge": 256},
    },
}
SPECIAL_TOKENS = {IMAGE: "<image>", START: "<fake_token_around_image>", VIDEO: "<global-img>", 33: "<end_of_utterance>"}
QWEN_TOKENS = {IMAGE: "<|image_pad|>", START: "<|vision_start|>", VIDEO: "<|video_pad|>", 33: "<|vision_end|>"}


def save_model(family, folder):
    settings = copy.deepcopy(CONFIGS[family])
    settings["text_config"] |= {"head_dim": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    settings["vision_config"] |= {"hidden_act": "gelu"}  # CLIP's own has no CPU form in this wheel
    is_qwen = family.startswith("qwen")
    if is_qwen:
        settings["text_config"]["rope_parameters"]["mrope_section"] = [8, 4, 4]
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    # A new model lacks a part of the names that published checkpoints have, and that vLLM expects.
    file = folder / "model.safetensors"
    weights = {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in load_file(file).items()}
    save_file({name: weight.clone() for name, weight in weights.items()}, file, {"format": "pt"})

    special = QWEN_TOKENS if is_qwen else SPECIAL_TOKENS
    core = Tokenizer(models.WordLevel({special.get(n, f"t{n}"): n for n in range(VOCABULARY)}, "t0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="t2", pad_token="t0")
    tokenizer.add_special_tokens({"additional_special_tokens": list(special.values())})
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4} if family == "idefics3" else {}))
    return folder


@pytest.mark.parametrize("family", PROCESSORS)
def test_log_probs_with_images_follow_the_learner(family, tmp_path):
    learner = learner_of(save_model(family, tmp_path))
    # The last two differ only in their pixels.
    given = [([2, 2] if family == "idefics3" else [1, 2], 0), ([], 0), ([2], 1), ([2], 2)]
    prompts, media = zip(*(image_prompt(family, *one, after=[7, 8] * 70) for one in given), strict=True)
    with serving(tmp_path, *FOR_RL, "--enable-scale-out", "--skip-mm-profiling") as url, VLLM(url) as sampler:
        for _ in range(2):
            sampler.update_weights(learner)
            batch = sampler.sample(prompts, media=media, n=2, max_new_tokens=5, seed=0)
            assert differences(learner, batch).max() < 1e-3
            learner.update(batch, sw.losses.SFT())
            assert differences(learner, batch).max() > 0.1

"""Tiny random vision-language models, their prompts, and what plain transformers makes of a row."""

import copy

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.models import TINY, VOCABULARY

IMAGE, VIDEO, START = VOCABULARY - 1, VOCABULARY - 2, VOCABULARY - 3
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_GRID = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_QWEN = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
_DEEP = _GRID | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
_LLAMA = TINY | {"model_type": "llama"}
_TILES = {"text_config": _LLAMA, "vision_config": _TOWER, "image_token_id": IMAGE, "pad_token_id": 0}
_CLIP = {"text_config": _LLAMA, "vision_config": _TOWER | {"model_type": "clip_vision_model"}}
_CLIP |= {"image_token_index": IMAGE, "vision_feature_layer": -1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 32}
CONFIGS = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "llava": _CLIP,
    "llava_next": _CLIP | {"image_grid_pinpoints": [[16, 32], [32, 16]]},
    "mistral3": {
        "text_config": TINY | {"model_type": "mistral"},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        "image_token_index": IMAGE,
    },
    "qwen2_vl": _QWEN | {"text_config": TINY | _AXES, "vision_config": _GRID | {"embed_dim": 16, "hidden_size": 32}},
    "qwen2_5_vl": _QWEN
    | {"text_config": TINY | _AXES, "vision_config": _GRID | {"window_size": 8, "fullatt_block_indexes": [1]}},
    "qwen3_vl": _QWEN | {"text_config": TINY | _AXES, "vision_config": _DEEP},
    "qwen3_vl_moe": _QWEN | {"text_config": TINY | _AXES | _EXPERTS, "vision_config": _DEEP},
    "qwen3_5": _QWEN | {"text_config": TINY | _AXES | _DELTA, "vision_config": _GRID | {"num_position_embeddings": 16}},
    "gemma3": {
        "text_config": TINY | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _TOWER,
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 4,
    },
}


def tiny_vlm(family, seed=0):
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family])))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def image_prompt(family, sizes, seed, before=(1, 5), after=(7, 8)):
    """A prompt with one image for each of `sizes` (1 or 2), and its media as a processor would give them."""
    if not sizes:
        return [*before, *after], None
    generator = torch.Generator().manual_seed(seed)
    if family.startswith("qwen"):
        grid = torch.tensor([[1, 4, 2 + 2 * size] for size in sizes])
        shape, counts, media = [int(grid.prod(-1).sum()), 24], (grid.prod(-1) // 4).tolist(), {"image_grid_thw": grid}
    elif family in ("idefics3", "smolvlm"):
        mask = torch.ones(1, len(sizes), 16, 16, dtype=torch.bool)
        for number, size in enumerate(sizes):
            mask[0, number, 8 * size :] = False
        shape, counts, media = [1, len(sizes), 3, 16, 16], [4] * len(sizes), {"pixel_attention_mask": mask}
    elif family == "mistral3":
        shape, counts = [len(sizes), 3, 16, 16], [2 * size for size in sizes]
        media = {"image_sizes": torch.tensor([[16, 8 * size] for size in sizes])}
    elif family == "llava_next":
        shape, counts = [len(sizes), 3, 3, 16, 16], [16 + (36 if size == 1 else 40) for size in sizes]
        media = {"image_sizes": torch.tensor([[16, 32] if size == 1 else [32, 16] for size in sizes])}
    else:
        shape, counts, media = [len(sizes), 3, 16, 16], [16 if family == "llava" else 4] * len(sizes), {}
    prompt = [*before, *(token for count in counts for token in [START, *[IMAGE] * count]), *after]
    marks = (torch.tensor([prompt]) == IMAGE).long()
    media |= {"mm_token_type_ids": marks} if family.startswith("qwen") else {}
    media |= {"token_type_ids": marks} if family == "gemma3" else {}
    return prompt, media | {"pixel_values": torch.randn(shape, generator=generator)}


def image_rows(family):
    """Groups with 2, 0 and 1 images, the last again with other pixels, and again with another question."""
    prompts = [image_prompt(family, *given) for given in (([1, 2], 0), ([], 0), ([2], 1), ([2], 2))]
    prompts.append(image_prompt(family, [2], 2, after=(9,)))
    responses = [[3, 4, 5, 6], [3, 4, 9], [10, IMAGE, 11, VIDEO, 12]]
    return [
        {"prompt": prompt, "response": response, "media": media, "advantages": 1.0 - 0.7 * member, "group": group}
        for group, (prompt, media) in enumerate(prompts)
        for member, response in enumerate(responses)
    ]

"""LoRA, through peft. The adapter sits inside the transformers model, which keeps its class and its names."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ValueError("LoRA needs peft. Install it with: pip install 'sapwood[lora]'") from None
    return peft


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def adapted(model: Any, lora: Any) -> Any:
    """The model, out of any peft wrapper, with its own adapter or else a new one from `lora`."""
    if lora is None and not has_adapter(model):
        return model
    peft = import_peft()
    if lora is not None and not isinstance(lora, peft.LoraConfig):
        raise ValueError(f"`lora` takes a `peft.LoraConfig`, not a {type(lora).__name__}.")
    configs: list[Any] = list(model.peft_config.values()) if has_adapter(model) else [lora]
    for config in configs:
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise ValueError("Adapters that add tokens or wait for tokens are not supported. Use plain LoRA.")
    if not has_adapter(model):
        # peft writes into the configuration that it is given.
        return peft.get_peft_model(model, copy.deepcopy(lora)).get_base_model()
    model = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    if len(model.peft_config) > 1:
        raise ValueError(
            f"The model has several adapters ({', '.join(model.peft_config)}). Keep only the one to train."
        )
    (own,) = model.peft_config.values()
    if lora is not None and any(getattr(own, name, None) != getattr(lora, name) for name in ("r", "lora_alpha")):
        raise ValueError(
            "The model already has an adapter, whose `r` or `lora_alpha` differs from `lora`'s. Leave `lora` out to "
            "go on training it, or merge it into the model first."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):  # peft loads adapters frozen
        peft.tuners.tuners_utils.set_requires_grad(model, list(model.peft_config))
    return model


def low_rank_parts(layer: Any) -> tuple[Any, list[tuple[nn.Linear, nn.Linear, float]]]:
    """A plain LoRA layer's base, and each adapter's two factors and scale. Any other layer is its own base."""
    is_lora = type(layer).__module__ == "peft.tuners.lora.layer" and type(layer).__name__ == "Linear"
    if not is_lora or layer.lora_variant or any(up.bias is not None for up in layer.lora_B.values()):
        return layer, []
    idle = layer.merged or layer.disable_adapters
    names = [] if idle else [name for name in layer.active_adapters if name in layer.lora_A]
    return layer.base_layer, [(layer.lora_A[name], layer.lora_B[name], layer.scaling[name]) for name in names]


def save_adapter(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """Writes what `peft.PeftModel.from_pretrained` reads. `weights` is the model's whole `state_dict`."""
    peft = import_peft()
    ((name, config),) = copy.deepcopy(model.peft_config).items()
    for key, weight in model.named_parameters():
        is_saved = name in key.split(".") or (key.endswith(".bias") and getattr(config, "bias", "none") != "none")
        if weight.requires_grad and not is_saved:
            raise ValueError(f"`{key}` learns but is no part of the adapter, so it would be lost. Pass `merge=True`.")
    own = peft.get_peft_model_state_dict(model, weights, name, save_embedding_layers=False)
    own = {f"base_model.model.{key}": x.contiguous().clone() for key, x in own.items()}
    save_file(own, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    base = config.base_model_name_or_path
    config.base_model_name_or_path = str(Path(base).resolve()) if base and Path(base).is_dir() else base
    config.task_type = config.task_type or (None if hasattr(model.config, "vision_config") else "CAUSAL_LM")
    config.inference_mode = True
    origin = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)


def merged(model: Any, weights: dict[str, Tensor]) -> Any:
    """A plain model, fit only for saving, with the adapter added in. `model` and `weights` stay as they are."""
    peft = import_peft()
    ((name, config),) = copy.deepcopy(model.peft_config).items()
    if isinstance(getattr(config, "init_lora_weights", None), str):
        config.init_lora_weights = True  # the other schemes read weights, which the empty model lacks
    with torch.device("meta"):
        wrapper = peft.get_peft_model(type(model)(copy.deepcopy(model.config)), config, name)
    # In half precision, adding the adapter's product would round most of it away.
    wide = {key: x.to("cpu", torch.float32, copy=True) if x.is_floating_point() else x for key, x in weights.items()}
    wrapper.get_base_model().load_state_dict(wide, assign=True)
    plain = wrapper.get_base_model()
    plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
    wrapper.merge_and_unload()
    # An adapter on one of two tied weights makes them differ.
    is_tied = any(getattr(c, "tie_word_embeddings", False) for c in (model.config, model.config.get_text_config()))
    table, head = plain.get_input_embeddings(), plain.get_output_embeddings()
    if is_tied and torch.equal(table.weight, head.weight):
        plain.config, head.weight = copy.deepcopy(model.config), table.weight
    plain.generation_config = model.generation_config
    return plain

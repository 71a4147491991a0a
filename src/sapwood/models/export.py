"""Writing a model as a folder that plain transformers or peft loads."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor

from sapwood.models.adapters import has_adapter, merged, save_adapter
from sapwood.models.quantisation import require_unquantised


def export_model(model: Any, weights: dict[str, Tensor], folder: Path, merge: bool) -> None:
    """`weights` is the model's whole `state_dict`. With an adapter it writes that alone, unless it is to `merge`."""
    if merge:
        require_unquantised(model, "take an adapter into its weights", "Export the adapter alone.")
    if not has_adapter(model):
        model.save_pretrained(folder, state_dict=weights)
        if model.dtype.itemsize < 4 and any(weight.requires_grad for weight in model.parameters()):
            _declare_fp32(model.config, folder)
    elif merge:
        merged(model, weights).save_pretrained(folder)
    else:
        save_adapter(model, weights, folder)
        if (settings := getattr(model, "generation_config", None)) is not None:
            # Training may have taught it an end token that the base model lacks.
            settings.to_json_file(folder / "generation_config.json")


def _declare_fp32(config: Any, folder: Path) -> None:
    """transformers goes by the first weight. If that is frozen, it would load what was learned rounded."""
    config = copy.deepcopy(config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = "float32"
    config.save_pretrained(folder)

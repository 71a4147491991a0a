"""Which kind of robot policy a model becomes."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from sapwood.loading import load_policy
from sapwood.models.sources import Source
from sapwood.policies.actions import ActionTokens
from sapwood.policies.base import Policy
from sapwood.robots.module_policy import WEIGHTS_FILE, ModulePolicy
from sapwood.robots.small_vla import SETTINGS_FILE, SmallVLA
from sapwood.robots.vision_policy import STATE_FILE, ChunkPolicy, VisionPolicy


def robot_policy(model: Any, actions: ActionTokens, source: Source | None, *, layout: str, **settings: Any) -> Policy:
    if not isinstance(actions, ActionTokens):
        raise ValueError(f"`actions` takes an `ActionTokens`, not a {type(actions).__name__}.")
    # OpenVLA is a transformers model too, but its `forward` is its own, and lays out the images itself.
    if not type(model).forward.__module__.startswith("transformers.models."):
        if layout not in ("auto", "rows"):
            raise ValueError(
                f"A {type(model).__name__} lays out its own inputs, so its layout is 'rows', not {layout!r}."
            )
        return ModulePolicy(model, actions, **settings)
    if actions.decoding == "autoregressive":
        return VisionPolicy(model, actions, layout=layout, **settings)
    policy = ChunkPolicy(model, actions, layout=layout, **settings)
    if source is not None and (saved := source.file(STATE_FILE)):
        weights = load_file(saved)
        if policy.state_projection is None or weights["weight"].shape[1] != actions.state_dim:
            raise ValueError(
                f"{source.name} has a `state_dim` of {weights['weight'].shape[1]}, not {actions.state_dim}."
            )
        policy.state_projection.load_state_dict(weights)
    return policy


def load_robot_policy(folder: Path, **keywords: Any) -> Policy:
    """From a folder that `Learner.export` wrote."""
    actions = ActionTokens.load(folder)
    if (folder / SETTINGS_FILE).exists():
        return load_policy(SmallVLA.from_pretrained(folder), actions=actions, **keywords)
    if (folder / WEIGHTS_FILE).exists() and not (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds the weights of your own module, but not its code. Build the module, load {WEIGHTS_FILE} "
            "into it, and call `load_policy(module, actions=ActionTokens.load(folder))`."
        )
    return load_policy(folder, actions=actions, **keywords)

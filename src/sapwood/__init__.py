"""Exact, fast policy updates for language, vision-language and robot policies."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sapwood import advantages as advantages
    from sapwood import correction as correction
    from sapwood import functional as functional
    from sapwood import integrations as integrations
    from sapwood import losses as losses
    from sapwood import reference as reference
    from sapwood import rewards as rewards
    from sapwood import robots as robots
    from sapwood.learner import Learner as Learner
    from sapwood.policies import Policy as Policy
    from sapwood.policies import load_policy as load_policy
    from sapwood.policies.actions import ActionTokens as ActionTokens
    from sapwood.rollouts import Rollouts as Rollouts
    from sapwood.sampling import sample as sample
    from sapwood.training import Sampler as Sampler
    from sapwood.training import train as train
    from sapwood.verification import verify as verify

# Names load on first use, so that `sapwood --help` does not wait for torch.
_MODULES = {"advantages", "correction", "functional", "integrations", "losses", "reference", "rewards", "robots"}
_HOMES = {
    "ActionTokens": "policies.actions",
    "Learner": "learner",
    "Policy": "policies",
    "Rollouts": "rollouts",
    "Sampler": "training",
    "load_policy": "policies",
    "sample": "sampling",
    "train": "training",
    "verify": "verification",
}
__all__ = sorted({*_MODULES, *_HOMES})


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"sapwood.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"sapwood.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'sapwood' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

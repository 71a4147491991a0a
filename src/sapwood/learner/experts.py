"""What the learner knows of a mixture's experts before and after its passes. L layers of E experts, k chosen."""

import numpy as np
from torch import Tensor

from sapwood.errors import RowError
from sapwood.models.traits import Mixture
from sapwood.rollouts import Rollouts
from sapwood.rollouts.routes import UNKNOWN


def check_routes(batch: Rollouts, mixture: Mixture, model: str) -> None:
    """Refuses `routed_experts` that the `model` (its name) cannot replay."""
    shape = (len(mixture.routers), mixture.k)
    for row, routes in enumerate(batch.column("routed_experts")):
        if routes is None:
            continue
        if mixture.obstacle is not None:
            problem = f"cannot be replayed on {model}, because {mixture.obstacle}. Leave the column out"
        elif routes.shape[1:] != shape:
            problem = (
                f"has {routes.shape[1]} layers of {routes.shape[2]} experts, but {model} has {shape[0]} mixture "
                f"layers that choose {shape[1]}. Leave out layers that have no experts"
            )
        elif routes.max() >= mixture.experts:
            problem = f"holds expert {routes.max()}, but {model} numbers its experts from 0 to {mixture.experts - 1}"
        else:
            continue
        raise RowError("Row ", row, f": `routed_experts` {problem}.")


def check_balancing(mixture: Mixture, model: str, term: str) -> None:
    if mixture.obstacle is not None:
        raise ValueError(f"{term} cannot be computed for {model}, because {mixture.obstacle}.")
    if not mixture.gives_probabilities:
        raise ValueError(f"{term} cannot be computed for {model}, because its routers give no probabilities.")


def recorded_counts(batch: Rollouts, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
    """[L, E] how often each expert is chosen for a scored token, in the rows whose `routed_experts` say so; and [R]
    bool, the other rows with scored tokens."""
    counts = np.zeros((len(mixture.routers), mixture.experts))
    first_of_layer = mixture.experts * np.arange(len(counts))[:, None]
    unknown = batch.scored_counts > 0
    rows = zip(batch.column("prompt"), batch.column("routed_experts"), batch.split(batch.mask), strict=True)
    for row, (prompt, routes, mask) in enumerate(rows):
        if routes is None or ((scored := routes[len(prompt) - 1 :][mask]) == UNKNOWN).any():
            continue
        counts += np.bincount((scored + first_of_layer).ravel(), minlength=counts.size).reshape(counts.shape)
        unknown[row] = False
    return counts, unknown


def routing_metrics(batch: Rollouts, computed: np.ndarray, rerouted: Tensor) -> dict[str, float]:
    """From the [N] output `rerouted`, over the rows with routes among the [R] `computed`."""
    replayed = (computed & batch.has("routed_experts"))[batch.scored_rows]
    return {"experts/rerouted": float(rerouted.numpy()[replayed].mean())} if replayed.any() else {}

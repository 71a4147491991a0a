"""From a pass's features to its scores, and to its part of the loss."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from sapwood.kernels.head import Targets, TargetScores, head_loss, head_scores
from sapwood.kernels.upload import upload
from sapwood.models.features import Features
from sapwood.plan import Pass
from sapwood.rollouts import Rollouts


@dataclass(frozen=True)
class Request:
    """What the learner wants from the passes over one batch."""

    batch: Rollouts
    ids: np.ndarray  # [N] the batch's scored tokens
    temperature: np.ndarray  # [N]
    outputs: Collection[str]  # of `log_probs`, `entropy`, `sum_pi_squared` and `new_values`
    loss: Callable[[np.ndarray, Mapping[str, Tensor]], Tensor] | None = None  # of the scored tokens at some places
    whole_rows: bool = False  # whether `loss` must see all of a row's tokens at once

    @classmethod
    def over(cls, batch: Rollouts, outputs: Collection[str], **settings: Any) -> Request:
        ids = np.concatenate([np.zeros(0, np.int64), *batch.column("response")])[batch.mask]
        temperature = np.array(batch.column("temperature", 1.0))[batch.scored_rows]
        return cls(batch, ids, temperature, outputs, **settings)


def score_pass(
    features: Features, work: Pass, request: Request, value_head: nn.Linear | None
) -> tuple[Tensor | None, TargetScores]:
    """The pass's part of the loss, if one is asked for, and its [P] outputs, detached."""
    outputs = {}
    if "new_values" in request.outputs and value_head is not None:
        states = features.hidden[upload(features.sources, features.hidden.device), : value_head.in_features]
        outputs["new_values"] = value_head(states.to(value_head.weight.dtype))[:, 0]
    loss = None
    if set(request.outputs) - {"new_values"}:
        loss, scores = _through_head(features, work.scored, request, outputs.get("new_values"))
        outputs |= scores
    if loss is None and request.loss is not None:
        loss = request.loss(work.scored, outputs)
    return loss, {name: output.detach() for name, output in outputs.items()}


def _through_head(
    features: Features, scored: np.ndarray, request: Request, values: Tensor | None
) -> tuple[Tensor | None, TargetScores]:
    # The head computes each distinct (position, temperature) once, and takes its targets in that order.
    temperature = request.temperature[scored]
    order = np.lexsort((temperature, features.sources))
    sources, temperature = features.sources[order], temperature[order]
    is_new = np.append(True, (sources[1:] != sources[:-1]) | (temperature[1:] != temperature[:-1]))
    targets = Targets(is_new.cumsum() - 1, request.ids[scored[order]] - features.first_id, temperature[is_new])
    states = features.hidden if features.logits is None else features.logits
    states = states.index_select(0, upload(sources[is_new], features.hidden.device))

    loss, objective = None, request.loss
    if objective is None or request.whole_rows:
        scores = head_scores(states, features.head, targets, request.outputs)
    else:
        values = None if values is None else values[upload(order, features.hidden.device)]
        leaf = None if values is None else values.detach().requires_grad_()

        def chunk_loss(part: slice, scores: TargetScores) -> Tensor:
            return objective(scored[order[part]], scores if leaf is None else scores | {"new_values": leaf[part]})

        loss, scores = head_loss(states, features.head, targets, request.outputs, chunk_loss)
        if values is not None and leaf is not None and leaf.grad is not None:
            loss = loss + ((values - leaf.detach()) * leaf.grad).sum()
    back = upload(order.argsort(), features.hidden.device)
    return loss, {name: score[back] for name, score in scores.items()}

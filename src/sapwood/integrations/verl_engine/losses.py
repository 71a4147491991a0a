"""Giving a learner the gradient that verl's loss has over verl's own micro-batches.

sapwood's passes hold other rows than those micro-batches do. For a loss that is a sum over rows that changes nothing,
and it is taken pass by pass. Any other loss is taken on verl's micro-batches, from scores that are computed first.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo import core_algos
from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches
from verl.workers.utils.losses import ppo_loss, sft_loss, value_loss

from sapwood.integrations.verl_engine.batches import Luggage, as_model_output
from sapwood.rollouts import Rollouts

ByRow = Mapping[str, Sequence[Tensor]]  # each output of the model, with one tensor a row

_SUMS_OVER_ROWS = {
    core_algos.get_policy_loss_fn(name)
    for name in ("vanilla", "gspo", "cispo", "sapo", "gpg", "dro", "dppo_tv", "dppo_kl")
}


def adds_over_rows(loss_function: Any) -> bool:
    """Whether the loss is known to be the same however the rows are split."""
    if not isinstance(loss_function, partial):
        return getattr(loss_function, "adds_over_rows", False)
    function, config = loss_function.func, loss_function.keywords.get("config")
    if function not in (ppo_loss, value_loss):
        return function is sft_loss or adds_over_rows(function)
    if config is None:
        return False
    if config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None:
        return False  # it then divides by the longest response of the micro-batch
    if function is value_loss:
        return True
    policy_loss = core_algos.get_policy_loss_fn(config.policy_loss.get("loss_mode", "vanilla"))
    return policy_loss in _SUMS_OVER_ROWS or adds_over_rows(policy_loss)


def loss_of_a_pass(
    loss_function: Callable[..., Any], luggage: Luggage, dp_size: int, rows: Rollouts, scores: ByRow
) -> Tensor:
    """For `forward_backward_custom`: verl's loss, with one pass as its micro-batch."""
    device = next(iter(scores.values()))[0].device
    data = luggage.micro_batch(rows).to(device)
    value, _ = loss_function(model_output=as_model_output(rows, scores, device), data=data, dp_group=None)
    return value / dp_size  # verl averages over ranks, and sapwood adds


def linear_loss(rows: Rollouts, scores: ByRow) -> Tensor:
    """For `forward_backward_custom`: the loss whose gradient for each output is given in the column `d_<output>`."""
    products = []
    for name, by_row in scores.items():
        flat = torch.cat(list(by_row))
        products.append((flat * torch.cat(rows.column(f"d_{name}")).to(flat.device)).sum())
    return torch.stack(products).sum()


class MicroBatches:
    """This rank's rows as verl's own engine splits them. All ranks of `dp_group` make it together."""

    def __init__(self, data: Any, batch: Rollouts, dp_group: Any, device: Any) -> None:
        self._data, self._batch, self._dp_group, self._device = data, batch, dp_group, device
        self._parts, self._indices = prepare_micro_batches(data=data, dp_group=dp_group, same_micro_num_in_dp=True)
        size = len(batch) // len(self._parts)
        self._rows = self._indices or [list(range(first, first + size)) for first in range(0, len(batch), size)]

    def evaluate(self, loss_function: Callable[..., Any], scores: ByRow) -> dict[str, Any]:
        """The `loss` and `metrics` that verl's engine would return. Scores that require a gradient get it."""
        results = []
        for part, rows in zip(self._parts, self._rows, strict=True):
            own = {name: [by_row[row] for row in rows] for name, by_row in scores.items()}
            output = as_model_output(self._batch[rows], own, self._device)
            value, metrics = loss_function(model_output=output, data=part.to(self._device), dp_group=self._dp_group)
            if value.requires_grad:
                value.backward()
            results.append({"loss": value.item(), "metrics": metrics})
        return postprocess_batch_func(results, self._indices, self._data)

"""One of verl's batches, on its way through a learner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from verl.utils import tensordict_utils as tu
from verl.utils.metric import Metric

from sapwood import distributed
from sapwood.integrations.verl_engine import losses
from sapwood.integrations.verl_engine.batches import Luggage, as_model_output, to_rollouts
from sapwood.integrations.verl_engine.ranks import DataParallel
from sapwood.integrations.verl_engine.settings import check_request, fixed_max_tokens
from sapwood.learner import Learner
from sapwood.rollouts import Rollouts

LossFunction = Callable[..., Any]  # verl's: (model_output, data, dp_group) -> (loss, metrics)


class Work:
    """Every rank makes one, and calls one of its methods. They return what verl's `forward_backward_batch` does."""

    def __init__(
        self,
        learner: Learner,
        ranks: DataParallel,
        data: Any,
        loss_function: LossFunction | None,
        replays_routing: bool,
    ) -> None:
        self._learner, self._ranks, self._data, self._loss_function = learner, ranks, data, loss_function
        with distributed.together():
            check_request(data, loss_function)
            self._batch = to_rollouts(data, replays_routing=replays_routing) if ranks.leads else Rollouts()
        lengths = [len(row) for row in data["input_ids"].unbind()] if ranks.leads else []
        marked = data["loss_mask"].sum().item() if ranks.leads else 0
        n_marked, n_tokens, longest = zip(
            *distributed.all_gather((marked, sum(lengths), max(lengths, default=1))), strict=True
        )
        tu.assign_non_tensor(data, batch_num_tokens=sum(n_marked), dp_size=ranks.size, sp_size=ranks.sequence_parallel)
        self._tokens_in_rows = sum(n_tokens)
        learner.max_tokens = self._tokens_per_pass(max(longest))

        self._is_critic = learner.policy.value_head is not None
        wants_entropy = tu.get(data, "calculate_entropy", False)
        self._outputs = ["values"] if self._is_critic else ["log_probs", "entropy"] if wants_entropy else ["log_probs"]
        self._wants_squares = not self._is_critic and bool(tu.get(data, "calculate_sum_pi_squared", False))
        self._learners_metrics: dict[str, float] = {}
        self._micro_batches = None
        if ranks.leads and loss_function is not None:
            self._micro_batches = losses.MicroBatches(data, self._batch, ranks.group, learner.policy.device)

    def forward(self) -> dict[str, Any]:
        scores = self._score()
        return self._finished(self._evaluate(scores), scores, with_scores=True)

    def forward_backward(self) -> dict[str, Any]:
        if self._loss_function is None:
            raise ValueError("A backward pass needs a loss. Give one to the worker's `set_loss_fn`.")
        if losses.adds_over_rows(self._loss_function) and not self._wants_squares:
            result, scores = self._in_one_pass(self._loss_function)
        else:
            result, scores = self._with_scores_first()
        return self._finished(result, scores, with_scores=tu.get(self._data, "return_model_output", False))

    def _tokens_per_pass(self, longest_row: int) -> int:
        """For one rank. The size of a pass changes no result."""
        if (fixed := fixed_max_tokens()) is not None:
            return fixed
        if tu.get(self._data, "use_dynamic_bsz", True):
            in_micro_batch = int(self._data["max_token_len_per_gpu"])
        else:
            in_micro_batch = self._data["micro_batch_size_per_gpu"] * longest_row // self._ranks.sequence_parallel
        # verl's micro-batches are sized for rows that share nothing. A long prefix would leave little room beside it.
        # A new learner goes by the memory that is free now, with vLLM asleep or awake.
        return max(in_micro_batch, Learner(self._learner.policy).max_tokens)

    def _score(self) -> losses.ByRow:
        if self._is_critic:
            return {"values": self._learner.values(self._batch)}
        scores = self._learner.score(self._batch, "entropy" in self._outputs, sum_pi_squared=self._wants_squares)
        return {name: by_row for name, by_row in vars(scores).items() if by_row is not None}

    def _evaluate(self, scores: losses.ByRow) -> dict[str, Any]:
        if self._micro_batches is None or self._loss_function is None:
            return {"model_output": {}, "loss": [1.0], "metrics": {}}  # verl's engine reports this loss for none
        return self._micro_batches.evaluate(self._loss_function, scores)

    def _in_one_pass(self, loss_function: LossFunction) -> tuple[dict[str, Any], losses.ByRow]:
        luggage = Luggage(self._data)
        scores: dict[str, Any] = {}
        self._learners_metrics = self._learner.forward_backward_custom(
            luggage.added_to(self._batch) if self._ranks.leads else self._batch,
            partial(losses.loss_of_a_pass, loss_function, luggage, self._ranks.size),
            columns=luggage.columns,
            outputs=self._outputs,
            statistics=scores,
        )
        # Some of verl's metrics are means of its micro-batches' means, so they are taken on those.
        with torch.no_grad():
            return self._evaluate(scores), scores

    def _with_scores_first(self) -> tuple[dict[str, Any], losses.ByRow]:
        scores = self._score()
        leaves = {name: [row.clone().requires_grad_() for row in by_row] for name, by_row in scores.items()}
        result = self._evaluate(leaves)
        gradients = {
            f"d_{name}": [
                torch.zeros_like(row) if row.grad is None else row.grad / self._ranks.size for row in leaves[name]
            ]
            for name in self._outputs
        }
        batch = self._batch.with_columns(**gradients)
        self._learners_metrics = self._learner.forward_backward_custom(
            batch, losses.linear_loss, columns=list(gradients), outputs=self._outputs
        )
        return result, scores

    def _finished(self, result: dict[str, Any], scores: losses.ByRow, with_scores: bool) -> dict[str, Any]:
        if with_scores and self._ranks.leads:
            result["model_output"] = as_model_output(self._batch, scores, "cpu")
        computed = float(self._learner.tokens_by_rank.sum())
        added = {"sapwood/tokens_computed": computed, "sapwood/tokens_saved": self._tokens_in_rows - computed}
        if "experts/rerouted" in self._learners_metrics:
            added["sapwood/experts_rerouted"] = self._learners_metrics["experts/rerouted"]
        result["metrics"] |= Metric.from_dict(added, aggregation="mean")  # they are the same on every rank
        return result

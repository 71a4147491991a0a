"""Running a loss on given log-probs, with no model."""

import numpy as np
import torch

import sapwood as sw
from sapwood.losses.objective import MODEL_OUTPUTS, Objective


def batch_of(*rows):
    """Rows from their columns alone: the tokens are made up, as many as the first list among them is long."""
    lengths = [next((len(value) for value in row.values() if isinstance(value, list)), 1) for row in rows]
    return sw.Rollouts.from_rows(
        {"prompt": [1, 3 + number % 30], "response": [5] * length} | row
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True))
    )


class Result:
    """The model's outputs are read from the batch's columns of the same names. Each row is a pass of its own."""

    def __init__(self, loss, batch, dtype=torch.float64):
        outputs = {
            name: torch.tensor(batch.flat(name)[batch.mask], dtype=dtype, requires_grad=True)
            for name in MODEL_OUTPUTS
            if name in batch.columns
        }
        objective = Objective(loss, batch, score=lambda names: outputs, skip_zero_advantage=False)
        passes = [np.flatnonzero(batch.scored_rows == row) for row in np.flatnonzero(objective.computed)]
        total = sum(
            (objective.value(index, {name: x[index] for name, x in outputs.items()}) for index in passes),
            sum(x[:0].sum() for x in outputs.values()),
        )
        total.backward()
        self.loss = total.item()
        self.gradients = {name: x.grad.numpy() for name, x in outputs.items()}
        self.gradient = self.gradients.get("log_probs")
        self.metrics, self.statistics = objective.report(outputs)

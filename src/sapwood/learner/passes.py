"""Running a batch's passes through a policy."""

import numpy as np
import torch
from torch import Tensor

from sapwood.models.prefix import Prefix
from sapwood.plan import Pass
from sapwood.policies import Policy, Request


def run_passes(policy: Policy, request: Request, rows: np.ndarray, max_tokens: int) -> tuple[dict[str, Tensor], int]:
    """Scores these rows and, if the request has a loss, adds its gradient.

    Returns the [N] outputs on the CPU, 0 for other rows, and the number of tokens computed.
    """
    done: list[tuple[np.ndarray, dict[str, Tensor]]] = []

    def run(work: Pass, prefix: Prefix | None) -> None:
        if work.children:
            held = policy.hold(work, request.batch, prefix)
            for child in work.children:
                run(child, held)
            held.backward()
            return
        loss, outputs = policy(work, request, prefix)
        if loss is not None and loss.requires_grad:
            loss.backward()
        done.append((work.scored, outputs))

    passes = policy.plan(request.batch, rows, max_tokens, hold=True)
    with torch.set_grad_enabled(request.loss is not None), policy.running():
        for work in passes:
            run(work, None)
    return collect(request, done), sum(work.size for work in passes)


def collect(request: Request, done: list[tuple[np.ndarray, dict[str, Tensor]]]) -> dict[str, Tensor]:
    """The passes' outputs in their places among the N. Only now does the host wait for the device."""
    outputs = {name: torch.zeros(len(request.ids), dtype=torch.float64) for name in request.outputs}
    for scored, part in done:
        for name, whole in outputs.items():
            whole[scored] = part[name].cpu().double()
    return outputs

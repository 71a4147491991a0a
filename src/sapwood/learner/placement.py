"""Spreading a policy over the ranks, as a learner's settings ask."""

from typing import Any

from torch.optim import Optimizer

from sapwood.distributed.ranks import Ranks
from sapwood.learner.executor import Executor
from sapwood.models.quantisation import require_unquantised
from sapwood.parallel.deferred import settle
from sapwood.parallel.layers import find_decoder
from sapwood.parallel.mesh import mesh_ranks
from sapwood.parallel.sequence import SequenceParallel
from sapwood.policies import Policy
from sapwood.policies.fitting import check_fits


def check_room(policy: Policy, ranks: Ranks, mesh: Any, offload: bool, optimizer: Optimizer | None) -> None:
    """Refuses a policy that cannot be trained on its device. `optimizer` is None until the policy is placed."""
    sharding = policy.sharding
    with ranks.together():
        grid = mesh_ranks(mesh) if sharding is None else sharding.ranks
        check_fits(policy, len(grid[0]), offload if sharding is None else sharding.offload, optimizer)
        if sharding is not None and type(optimizer).__module__.startswith("bitsandbytes"):
            raise ValueError(
                "The optimisers of bitsandbytes, such as 8-bit AdamW, cannot step sharded or offloaded weights. "
                "Use torch's AdamW."
            )


def make_executor(policy: Policy, ranks: Ranks, mesh: Any, offload: bool, sequence_parallel: int) -> Executor:
    """It shards the policy if there are several ranks or the settings ask for it, unless that is done already."""
    decoder, _ = find_decoder(policy) if sequence_parallel > 1 else (None, [])
    if sequence_parallel > 1 and (policy.layout == "rows" or decoder is None):
        raise ValueError(
            "`sequence_parallel` needs a transformers decoder whose tokens meet only in sapwood's attention, "
            f"which is one in the layout 'tree' or 'packed'. This policy's is {policy.layout!r}."
        )
    if sequence_parallel > 1 and policy.traits is not None and policy.traits.recurrent:
        raise ValueError(
            "`sequence_parallel` cannot split a pass through recurrent or convolution layers, which "
            f"{type(policy.model).__name__} has. Use `sequence_parallel=1`."
        )
    if ranks.size > 1 or mesh is not None or offload:
        require_unquantised(policy.model, "be sharded or offloaded", "Use one process and no `offload`.")
        _shard(policy, mesh, offload)
    settle(policy.model)
    group = None if decoder is None else SequenceParallel(decoder, sequence_parallel, policy.device)
    return Executor(policy, ranks, group)


def _shard(policy: Policy, mesh: Any, offload: bool) -> None:
    from sapwood.parallel.sharding import Sharding  # FSDP2 takes a second to import

    grid = mesh_ranks(mesh)
    sharding = policy.sharding or Sharding(policy, grid, policy.device, policy.compute_dtype, offload)
    if (mesh is not None and grid != sharding.ranks) or (offload and not sharding.offload):
        raise ValueError(
            "An earlier learner has sharded this policy in another way. Give `mesh` and `offload` to the first."
        )

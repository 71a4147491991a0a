"""How the ranks are arranged."""

import os
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from sapwood.distributed.ranks import world_size


def mesh_ranks(mesh: Any) -> list[list[int]]:
    """The ranks as [replicas, shards], from `Learner`'s `mesh` argument."""
    ranks = world_size()
    if isinstance(mesh, DeviceMesh):
        if mesh.ndim > 2 or mesh.size() != ranks:
            raise ValueError(
                f"`mesh` has shape {list(mesh.shape)}, but must hold all {ranks} ranks, as [shards] or "
                "[replicas, shards]. There is no tensor or expert parallelism."
            )
        return mesh.mesh.view(-1, mesh.shape[-1]).tolist()
    if mesh is None or mesh == "hybrid":
        shards = ranks if mesh is None else int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        mesh = ranks // shards, shards
    match mesh:
        case [int(replicas), int(shards)] if replicas > 0 and replicas * shards == ranks:
            return [list(range(first, first + shards)) for first in range(0, ranks, shards)]
    raise ValueError(
        f"`mesh` must be None, 'hybrid', a DeviceMesh, or (replicas, shards) with a product of {ranks}, "
        f"the number of ranks, not {mesh!r}."
    )


def device_mesh(device_type: str, ranks: list[list[int]]) -> DeviceMesh:
    return _device_mesh(dist.group.WORLD, device_type, tuple(map(tuple, ranks)))


@cache  # each new group costs NCCL a set of buffers
def _device_mesh(world: Any, device_type: str, ranks: tuple[tuple[int, ...], ...]) -> DeviceMesh:
    if len(ranks) == 1:
        return init_device_mesh(device_type, (world_size(),), mesh_dim_names=("shard",))
    return DeviceMesh(device_type, [list(row) for row in ranks], mesh_dim_names=("replicate", "shard"))

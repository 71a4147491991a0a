"""Sharding a policy over ranks: the mesh, FSDP2 and Ulysses sequence parallelism."""

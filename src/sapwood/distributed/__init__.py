from sapwood.distributed.ranks import all_gather, gather_rows, rank, together, world_size

__all__ = ["all_gather", "gather_rows", "rank", "together", "world_size"]

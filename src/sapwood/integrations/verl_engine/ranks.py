"""The ranks as verl sees them."""

import torch.distributed as dist


class DataParallel:
    """verl gives the same rows to each run of `sequence_parallel` ranks, and takes the results from the first."""

    def __init__(self, sequence_parallel: int) -> None:
        n_ranks = dist.get_world_size()
        if sequence_parallel < 1 or n_ranks % sequence_parallel:
            raise ValueError(
                f"`ulysses_sequence_parallel_size` is {sequence_parallel}, which must divide the number of ranks, "
                f"{n_ranks}."
            )
        self.sequence_parallel = sequence_parallel
        self.size = n_ranks // sequence_parallel
        self.rank, place = divmod(dist.get_rank(), sequence_parallel)
        #: Whether this rank is the first of its run. Only that one brings the rows to the learner.
        self.leads = place == 0
        self.group = dist.group.WORLD
        if sequence_parallel > 1:
            groups = [list(range(first, n_ranks, sequence_parallel)) for first in range(sequence_parallel)]
            self.group, _ = dist.new_subgroups_by_enumeration(groups)

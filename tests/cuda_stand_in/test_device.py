"""The stand-in itself: a test on it means something only if it keeps CUDA's rules and counts rightly."""

import pytest
import torch

from tests.cuda_stand_in import live_bytes, measure, on_stand_in, run


@on_stand_in()
def test_it_keeps_cudas_rules():
    x = torch.ones(2, 2, device="cuda")
    assert x.is_cuda and (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [[2, 2]]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, 2)
    with pytest.raises(TypeError, match="cuda"):
        x.numpy()
    with torch.autocast("cuda", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
        assert (x @ x).softmax(-1).dtype == torch.float32  # the CPU's autocast would leave it in bf16


@on_stand_in(memory=10_000)
def test_it_counts_bytes_and_runs_out_of_them():
    before = live_bytes()
    with measure() as usage:
        x = torch.ones(1000, device="cuda")
        x = (x + 1).view(10, 100).T
    assert (usage.peak_bytes, usage.kept_bytes) == (8000, 4000)
    assert torch.cuda.mem_get_info()[0] == 6000
    with pytest.raises(torch.OutOfMemoryError):
        x.double()
    del x
    assert live_bytes() == before


@on_stand_in()
def test_it_counts_operations_and_waits():
    x = torch.ones(4, device="cuda")
    with measure() as usage:
        x.add_(1)
        x.copy_(torch.ones(4), non_blocking=True)
    assert (usage.operations, usage.waits) == (2, 0)
    with measure() as usage:
        x.cpu()
        x[0].item()
        x.nonzero()
    assert usage.waits == 3


def sum_over_ranks():
    x = torch.tensor([1.0 + torch.distributed.get_rank()], device="cuda")
    torch.distributed.all_reduce(x)
    return x.item()


def test_ranks_reach_each_other():
    assert run(sum_over_ranks, ranks=2) == [3, 3]


def fail():
    raise ValueError("on purpose")


def test_a_failure_there_fails_the_test_here():
    with pytest.raises(pytest.fail.Exception, match="ValueError: on purpose"):
        run(fail)

"""Saving and loading: exact, at any number of ranks, and safe from kills, full disks and damage."""

import errno
import itertools
import json
import math
import os
import pickle
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from peft import LoraConfig
from torch.optim import lr_scheduler

import sapwood as sw
from sapwood.distributed import rank
from sapwood.distributed.access import whole
from sapwood.learner import DamagedCheckpoint
from tests.support.models import random_rows, tiny_model
from tests.support.parallel import Program, adamw, own, weights
from tests.support.ranks import CONTEXT, Group, on_ranks

ROWS, SFT = random_rows(4, 8), sw.losses.SFT()
LORA = {"lora": LoraConfig(r=1, target_modules=["v_proj"])}
assert_same_bits = partial(torch.testing.assert_close, rtol=0, atol=0)


def warm_up(optimizer):
    parts = [lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 3), lr_scheduler.MultiStepLR(optimizer, [2])]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def fresh(seed=0, policy=None, **settings):
    model = partial(tiny_model, seed=seed, tie_word_embeddings=True, num_hidden_layers=1)
    return Program(ROWS, None, model=model, policy=policy or {"value_head": True}).make(**settings)


def trained(steps=1, **settings):
    learner = fresh(**settings)
    for _ in range(steps):
        learner.update(own(ROWS), SFT)
    return learner


def state(learner):
    moments = [{name: whole(x).clone() for name, x in one.items()} for one in learner.optimizer.state.values()]
    return weights(learner), moments


def loaded(folder, seed=1, **settings):
    learner = fresh(seed, **settings)
    return learner.load(folder), state(learner)


def run(folder, first, last):
    """Steps of a loop that draws its prompts, samples and mini-batches at random."""
    learner, log = fresh(first, scheduler=warm_up), []
    if first:
        assert learner.load(folder) == {"step": first}
    for _ in range(first, last):
        batch = sw.sample(learner.policy, torch.randint(37, (2, 3)).tolist(), n=2, max_new_tokens=3)
        batch = sw.advantages.grpo(batch.with_columns(reward=[sum(tokens) for tokens in batch["response"]]))
        log.append((batch["prompt"], batch["response"], learner.update(batch, sw.losses.PPO(), minibatches=2)))
    learner.save(folder, extra={"step": last})
    return log, state(learner)


@pytest.mark.parametrize(("size", "stop"), [(1, 1), (1, 3), (2, 2)])
def test_a_fresh_process_goes_on_bit_for_bit(tmp_path, size, stop):
    unbroken = on_ranks(size, run, tmp_path / "unbroken", 0, 4)
    before = on_ranks(size, run, tmp_path / "broken", 0, stop)
    with Group(size) as group:
        after = group.call(run, tmp_path / "broken", stop, 4)
    for (want_log, want), (early, _), (late, got) in zip(unbroken, before, after, strict=True):
        assert early + late == want_log
        assert_same_bits(got, want)


def saved(folder, **settings):
    learner = trained(**settings)
    learner.save(folder)
    return state(learner)


def loaded_and_stepped(folder, **settings):
    learner = fresh(1, **settings)
    learner.load(folder)
    before = state(learner)
    learner.update(own(ROWS), SFT)
    return before, weights(learner)


@pytest.mark.parametrize(("writers", "mesh", "readers"), [(3, None, 2), (4, (2, 2), 1), (1, None, 4)])
def test_any_number_of_ranks_loads_what_any_number_saved(tmp_path, writers, mesh, readers):
    want = on_ranks(writers, partial(saved, mesh=mesh), tmp_path)[0]
    for got, stepped in on_ranks(readers, loaded_and_stepped, tmp_path):
        assert_same_bits(got, want)
        torch.testing.assert_close(stepped, weights(trained(2)), rtol=1e-4, atol=1e-5)


def two_groups(parameters):
    return torch.optim.SGD([{"params": parameters[1:], "lr": 0.2}, {"params": parameters[:1]}], lr=0.1, momentum=0.9)


def fused(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, fused=True)


def between_passes_and_step(folder, optimizer):
    first, second = trained(optimizer=optimizer), fresh(1, optimizer=optimizer)
    first.forward_backward(own(ROWS), SFT)
    first.save(folder)
    second.forward_backward(own(ROWS[:3]), SFT)
    second.load(folder)
    assert first.optim_step() == second.optim_step()
    assert_same_bits(state(first), state(second))
    return weights(second)


@pytest.mark.parametrize("optimizer", [two_groups, fused])
def test_a_save_between_the_passes_and_the_step_keeps_the_gradient(tmp_path, optimizer):
    want = between_passes_and_step(tmp_path, optimizer)
    torch.testing.assert_close(on_ranks(2, between_passes_and_step, tmp_path, optimizer)[0], want, rtol=1e-4, atol=1e-5)


def test_an_adapters_base_is_checked_but_not_stored(tmp_path):
    (want, _), _ = on_ranks(2, partial(saved, policy=LORA), tmp_path)
    assert "q_proj" not in str(json.loads((tmp_path / "checkpoint.json").read_text())["content"]["tensors"])
    assert_same_bits(loaded(tmp_path, 0, policy=LORA)[1][0], want)
    with pytest.raises(ValueError, match="checksum of the frozen weight"):
        loaded(tmp_path, 1, policy=LORA)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": {"value_head": False}}, r"`value_head.weight` is \[1, 32\] there, and absent here"),
        ({"optimizer": two_groups}, "the optimiser is AdamW there, and SGD here"),
        ({"optimizer": lambda parameters: adamw(parameters[::-1])}, "the optimiser's weight 0"),
        ({"scheduler": warm_up}, "the scheduler is absent there"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, settings, message):
    saved(tmp_path)
    learner = trained(seed=1, **settings)
    before = state(learner)
    with pytest.raises(ValueError, match=message):
        learner.load(tmp_path)
    assert_same_bits(state(learner), before)


def test_a_learner_that_only_scores_takes_the_weights(tmp_path):
    want, _ = saved(tmp_path)
    learner = fresh(1, optimizer=None)
    learner.load(tmp_path)
    assert_same_bits(weights(learner), want)


def test_mistakes_are_named(tmp_path):
    learner = fresh()
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        learner.save(tmp_path / "file")
    with pytest.raises(ValueError, match="`extra` must be a dict that JSON can hold"):
        learner.save(tmp_path / "new", extra={"path": tmp_path})
    with pytest.raises(ValueError, match="There is no checkpoint"):
        learner.load(tmp_path / "new")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        learner.load(tmp_path)
    learner.save(tmp_path, extra={"best": -math.inf, "name": "żółw"})
    assert learner.load(tmp_path) == {"best": -math.inf, "name": "żółw"}
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="has version 2"):
        learner.load(tmp_path)
    assert (tmp_path / "file").read_text() == "mine"


def test_loading_unpickles_nothing(tmp_path, monkeypatch):
    want = saved(tmp_path)
    for owner, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(owner, name, None)
    assert_same_bits(loaded(tmp_path)[1], want)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def refuses_all(folders):
    learner = trained(seed=1)
    before = state(learner)
    for folder in folders:
        with pytest.raises(DamagedCheckpoint, match=f"{folder.name} is damaged"):
            learner.load(folder)
    assert_same_bits(state(learner), before)


def test_any_damage_to_any_file_is_refused_on_every_rank(tmp_path):
    on_ranks(2, saved, tmp_path / "good")
    folders = []
    for path in (tmp_path / "good").iterdir():
        data = path.read_bytes()
        places = range(1, len(data), len(data) // 5)
        for damaged in (
            None,
            b"",
            data[:-1],
            bytes(len(data)),
            *(flipped(data, at) for at in (*places, len(data) - 2)),
        ):
            folders.append(shutil.copytree(tmp_path / "good", tmp_path / f"copy{len(folders)}"))
            (folders[-1] / path.name).unlink() if damaged is None else (folders[-1] / path.name).write_bytes(damaged)
    refuses_all(folders)
    on_ranks(2, refuses_all, folders)


@contextmanager
def disk_of(size):
    """The system refuses to let a file of this process grow past `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def out_of_space(folder, full_rank):
    learner = trained()
    learner.save(folder / "last")
    learner.export(folder / "model")
    want, files = state(learner), {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    learner.update(own(ROWS), SFT)
    for name in ("last", "next"):
        size = 5000 if rank() == full_rank else 2**40
        with pytest.raises(OSError, match=r"Could not save .*File too large") as error, disk_of(size):
            learner.save(folder / name)
        assert error.value.errno == errno.EFBIG
    with pytest.raises(OSError, match=r"Could not export .*File too large"), disk_of(5000):
        learner.export(folder / "model")
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == files
    assert_same_bits(loaded(folder / "last")[1], want)


@pytest.mark.parametrize(("size", "full_rank"), [(1, 0), (2, 1)])
def test_a_full_disk_leaves_the_last_checkpoint_and_export(tmp_path, size, full_rank):
    on_ranks(size, out_of_space, tmp_path, full_rank)


def die_at(moment):
    """Counts this process's calls that touch the disk. Of its many writes, every tenth will do."""
    calls, writes = itertools.count(), itertools.count()

    def watch(frame, event, function):
        name = function.__name__ if event == "c_call" else None
        touches = next(writes) % 10 == 0 if name == "write" else name in ("mkdir", "open", "fsync", "replace", "unlink")
        if touches and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def killed_at_every_moment(folder, replacing):
    """Forks a process that saves, and is killed before its first call that touches the disk; then its second, ..."""
    torch.set_num_threads(1)
    learner, found = trained(), set()
    states = {1: state(learner)}
    learner.save(folder / "old", extra={"step": 1})
    learner.update(own(ROWS), SFT)
    states[2] = state(learner)
    reader, target = fresh(1), folder / "saved"
    for moment in itertools.count():
        shutil.rmtree(target, ignore_errors=True)
        if replacing:
            shutil.copytree(folder / "old", target)
        if not (child := os.fork()):
            die_at(moment)
            learner.save(target, extra={"step": 2})
            os._exit(0)
        finished = os.waitpid(child, 0)[1] == 0
        step = reader.load(target)["step"] if replacing or target.exists() else None
        found.add(step)
        if step:
            assert_same_bits(state(reader), states[step])
        learner.save(target)  # which must also clear up
        assert len(list(target.iterdir())) == 2 and sorted(os.listdir(folder)) == ["old", "saved"]
        if finished:
            assert found == {1 if replacing else None, 2} and step == 2 and moment > 8
            return


@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_any_moment_of_a_save_leaves_the_old_or_the_new(tmp_path, replacing):
    process = CONTEXT.Process(target=killed_at_every_moment, args=(tmp_path, replacing))
    process.start()
    process.join()
    assert process.exitcode == 0


def dies_while_writing(folder):
    learner = trained(2)
    if rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    learner.save(folder)


def test_a_kill_of_one_rank_leaves_the_last_checkpoint(tmp_path):
    want = on_ranks(2, saved, tmp_path)[0]
    with Group(2) as group, pytest.raises((EOFError, AssertionError)):
        group.call(dies_while_writing, tmp_path)
    assert group.processes[1].exitcode == -signal.SIGKILL
    assert_same_bits(loaded(tmp_path)[1], want)


def test_an_export_replaces_the_last_one_and_keeps_the_users_files(tmp_path):
    learner, mine = trained(policy=LORA), {"notes/a.txt": "a", "README.md": "b", "other.safetensors": "c"}
    (tmp_path / "notes").mkdir()
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    for merge in (False, True, False):
        learner.export(tmp_path, merge=merge)
        assert [(tmp_path / name).exists() for name in ("model.safetensors", "adapter_config.json")] == [
            merge,
            not merge,
        ]
        assert {name: (tmp_path / name).read_text() for name in mine} == mine


@pytest.mark.parametrize(("name", "message"), [("adapter_config.json", "loaded instead"), ("config.json", "overwrite")])
def test_an_export_that_would_be_hidden_or_lose_a_file_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=message):
        fresh().export(tmp_path)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "{}"

"""Callbacks, and the run in Weights & Biases."""

import pytest
import transformers

from sapwood.distributed import rank
from tests.support.ranks import on_ranks
from tests.support.trainer import train


class Recorder:
    def __init__(self, events):
        self.events = events

    def on_train_begin(self, step):
        self.events.append(("begin", step))

    def on_step_end(self, step, metrics, batch):
        self.events.append(("step", step, metrics.pop("episodes"), len(batch["advantages"])))

    def on_save(self, checkpoint):
        self.events.append(("save", checkpoint.name, checkpoint.is_dir()))

    async def on_evaluate(self, step, metrics):
        self.events.append(("evaluate", step, metrics["n"]))

    def on_train_end(self, **given):
        self.events.append(("end", sorted(given), (given["folder"] / "model").is_dir()))


def test_each_event_comes_in_its_turn(tmp_path):
    events = []
    run = train(tmp_path, callbacks={"name": Recorder, "events": events}, **{"checkpoint.every": 9})
    held_out = run.summary["after"]["n"]
    assert events == [
        *(("begin", 0), ("evaluate", 0, held_out), ("step", 1, 8, 8), ("step", 2, 8, 8)),
        *(("save", "step-000002", True), ("evaluate", 2, held_out)),
        ("end", ["folder", "learner", "step", "stop"], True),
    ]


def stopped_early(folder, event):
    def stop_at_two(self, step, stop):
        if step == 2 and rank() == 1:
            stop()

    settings = {"callbacks": type("Stopper", (), {event: stop_at_two}), "checkpoint.every": 9, "eval.every": 2}
    summary = train(folder, steps=5, **settings).summary
    return summary["steps"], summary["after"] is not None, train(folder, steps=5, resume=True, **settings).policy


@pytest.mark.parametrize("event", ["on_step_end", "on_evaluate"])
def test_one_ranks_callback_finishes_the_run_for_good(event, tmp_path):
    assert on_ranks(2, stopped_early, tmp_path, event) == [(2, True, None)] * 2
    assert (tmp_path / "checkpoints" / "step-000002").is_dir()


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (transformers.TrainerCallback, "on_epoch_begin` would never be called"),
        (lambda args, state: None, "asks for `args`"),
        (3, "takes functions"),
        ({"name": lambda: None, "patience": 3}, "only a class"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_run(callback, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", callbacks=[callback])
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_continues_its_wandb_run(tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}.items():
        monkeypatch.setenv(name, value)
    seen = []

    class Looks:
        def on_train_end(self):
            run = wandb.run
            seen.append((run.id, run.config["optim.lr"], run.summary["step"], run.summary["reward"]))

    settings = {"log.wandb": "project", "checkpoint.every": 1, "callbacks": Looks}
    try:
        train(tmp_path / "run", steps=1, **settings)
        resumed = train(tmp_path / "run", steps=2, resume=True, **settings | {"optim.lr": 0.5}).metrics
        train(tmp_path / "run", steps=1, overwrite=True, **settings)
    finally:
        wandb.teardown()
    first = seen[0][0]
    assert seen[:2] == [(first, 0.01, 1, resumed[0]["reward"]), (first, 0.5, 2, resumed[1]["reward"])]
    assert seen[2][0] != first

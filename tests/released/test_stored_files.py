"""What version 0.1.0 stored opens whole, and training goes on from it as it did then."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import sapwood as sw
from tests.released import programs
from tests.released.programs import FIXTURES
from tests.support.models import relative_error

# Times differ between machines, and how many tokens are computed is free to change.
TRAINING_METRICS = ("step", "loss", "grad_norm", "lr", "reward", "kl/mean")


@pytest.fixture
def project(tmp_path):
    """A copy, so that no test can change the fixtures."""
    return shutil.copytree(FIXTURES / "project", tmp_path / "moved")


def expected(name):
    path = FIXTURES / "expected" / name
    return json.loads(path.read_text()) if path.suffix == ".json" else load_file(path)


def assert_same_weights(got, want):
    # A step moves a weight by about 1e-2.
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_a_rollout_file_opens_whole_and_is_saved_as_it_was(project):
    batch = sw.Rollouts.load(project / "rollouts.jsonl")
    for got, want in zip(batch, programs.text_rows() + programs.media_rows(), strict=True):
        torch.testing.assert_close(got.pop("media", {}), want.pop("media", {}), rtol=0, atol=0)
        assert got == want
    batch.save(project / "again.jsonl")
    assert (project / "again.jsonl").read_text() == (project / "rollouts.jsonl").read_text()


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_checkpoint_goes_on_from_the_middle_of_a_step(kind, project):
    learner = programs.make_learner(project, kind)
    assert learner.load(project / f"checkpoint-{kind}") == programs.EXTRA
    assert relative_error(learner.gradients(), expected(f"{kind}-gradients.safetensors")) == 0

    batch = sw.Rollouts.load(project / "rollouts.jsonl")[: len(programs.text_rows())]
    for got, want in zip(programs.go_on(learner, batch), expected(f"{kind}-metrics.json"), strict=True):
        want.pop("tokens/computed", None)
        assert {name: got[name] for name in want} == pytest.approx(want, rel=1e-4, abs=1e-5)
    assert_same_weights(programs.weights(learner), expected(f"{kind}-weights.safetensors"))


def test_a_stopped_run_goes_on_to_the_same_weights(project):
    run = programs.train(project, "scripted", resume=True)
    for got, want in zip(run.metrics, expected("scripted-metrics.json"), strict=True):
        got, want = ({name: line[name] for name in TRAINING_METRICS} for line in (got, want))
        assert got == pytest.approx(want, rel=1e-4, abs=1e-5)
    exported = load_file(project / "scripted/model/model.safetensors")
    assert_same_weights(exported, expected("scripted-weights.safetensors"))


def test_a_stopped_run_with_the_built_in_sampler_keeps_its_logs_and_its_schedule(project):
    """Its later draws are free to change, so only what does not depend on them is compared."""
    logs = {path: path.read_text().splitlines() for path in (project / "sampled").glob("*.jsonl")}
    assert len(logs[project / "sampled/metrics.jsonl"]) == 2
    run = programs.train(project, "sampled", resume=True)
    for path, lines in logs.items():
        assert path.read_text().splitlines()[: len(lines)] == lines
    rates = [line["lr"] for line in expected("sampled-metrics.json")]
    assert [line["lr"] for line in run.metrics] == pytest.approx(rates)
    assert run.summary["steps"] == 5
    assert run.summary["before"]["n"] == run.summary["after"]["n"] == 4
    assert (project / "sampled/report.html").exists()

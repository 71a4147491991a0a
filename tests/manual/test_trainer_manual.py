"""The manual's examples, run as written but for a tiny model and fewer steps."""

import re
import tomllib
from pathlib import Path

import pytest

import sapwood as sw
from sapwood.config import Config
from sapwood.training import Run
from tests.support.trainer import command, save_chat_model

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ["own-task", "own-loop", "configuration", "rewards", "runs", "rollout-files", "migrating"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"^```(python|toml|jsonl) ?(\S*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXAMPLES = [(page, *block) for page in PAGES for block in BLOCK.findall((DOCS / f"{page}.md").read_text())]
RUNNABLE = [example for example in EXAMPLES if example[1] == "toml" or not example[2]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    save_chat_model(folder / MODEL)  # a folder of that name comes before the hub
    for _, _, name, text in EXAMPLES:
        if name:
            (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(("page", "language", "name", "text"), RUNNABLE, ids=[example[0] for example in RUNNABLE])
def test_example_runs(page, language, name, text, folder, monkeypatch, tmp_path):
    monkeypatch.chdir(folder)
    if language == "python":
        exec(text.replace("steps=20", "steps=1, eval={'limit': 2}").replace("range(10)", "range(1)"), {})
    else:  # a fragment is a change to the first whole configuration
        assert sw.train(name or "config.toml", out=tmp_path, **tomllib.loads(text) | {"steps": 1}).metrics


def test_every_setting_is_described():
    keys, page = list(Config.dotted_keys()), (DOCS / "configuration.md").read_text()
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in leaves if f"`{key}`" not in page] == []


def test_every_file_and_metric_of_a_run_is_described(folder, tmp_path):
    assert command("train", folder / "config.toml", "--out", tmp_path, "--set", "steps=1").exit_code == 0
    page = (DOCS / "runs.md").read_text()
    assert [path.name for path in tmp_path.glob("[!.]*") if f"`{path.name}" not in page] == []
    learners = ("loss", "grad_norm", "lr", "skipped", "tokens/scored", "ppo/", "sampler/", "reward/")
    assert [
        name for name in Run(tmp_path).metrics[0] if not name.startswith(learners) and f"`{name}`" not in page
    ] == []

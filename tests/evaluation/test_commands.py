"""`sapwood eval` and `sapwood export`, on runs, checkpoints and models."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sapwood as sw
from sapwood.training import Run
from tests.released import programs
from tests.robots.test_episodes import train_reaching
from tests.support.ranks import on_ranks
from tests.support.trainer import ROWS, TEMPLATE, command, letters, train, write_project

IDS = torch.tensor([[1, 20, 30, 40]])
LORA = {"r": 2, "target_modules": ["v_proj", "q_proj"], "alpha_pattern": {"layers.0.self_attn.v_proj": 40}}
SETTINGS = {"eval.every": 1, "checkpoint.every": 1, "checkpoint.keep": 3, "optim.lr": 0.1}
ONE_STEP = {"data": ROWS, "reward": letters, "steps": 1, "sampling": {"prompts": 1, "n": 2, "max_new_tokens": 2}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with two runs of 3 steps, `full` and `lora`, and their trained models' logits."""
    config = write_project(tmp_path_factory.mktemp("trained"))
    (config.parent / "other.jinja").write_text(TEMPLATE.replace("<s>a:", "<s>a: "))
    lora = {"lora": LORA, "data.chat_template": "other.jinja"}
    runs = [
        sw.train(config, out=config.parent / name, **SETTINGS | own) for name, own in [("full", {}), ("lora", lora)]
    ]
    return config.parent, {run.folder.name: run.policy.model(IDS).logits for run in runs}


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """A copy without the training data, seen from another working directory."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return shutil.copytree(trained[0], tmp_path / "project", ignore=shutil.ignore_patterns("train.jsonl"))


def succeed(*arguments):
    result = command(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def unfinish(run):
    shutil.rmtree(run / "model")
    (run / "summary.json").unlink()


def texts(run, step):
    return [(sample["response"], sample["reward"]) for sample in Run(run).eval_samples(step)]


@pytest.mark.parametrize(
    ("name", "path", "is_finished", "step"),
    [
        ("full", None, True, 0),
        ("full", "full", True, 3),
        ("full", "full/checkpoints/step-000001", True, 1),
        ("lora", "lora/checkpoints/step-000002", True, 2),
        ("lora", "lora", False, 3),
    ],
)
def test_eval_gives_what_the_run_measured_at_those_weights(name, path, is_finished, step, project, tmp_path):
    if not is_finished:
        unfinish(project / name)
    own = ["--set", "data.chat_template=other.jinja"] if name == "lora" else []
    succeed("eval", project / "config.toml", *(["--model", project / path] if path else []), *own)
    out = tmp_path / "elsewhere/runs/config-eval"
    assert texts(out, step) == texts(project / name, step) != texts(project / name, 0 if step else 3)
    summary, line = Run(out).summary, Run(project / name).log("evals")[step]
    assert summary["before"] is None and summary["after"] == {key: line[key] for key in summary["after"]}
    assert summary["after"]["sets"]["eval"]["n"] == 8 and not (out / "model").exists()


def test_eval_takes_an_exported_adapter_whatever_lora_the_settings_have(project):
    succeed("eval", project / "config.toml", "--model", project / "lora/model", "--out", "out", "--set", "lora.r=7")
    assert texts(project.parent / "elsewhere/out", 0) == texts(project / "lora", 3)


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize(("name", "flags"), [("full", []), ("lora", []), ("lora", ["--merge"])])
def test_an_export_is_the_trained_model(name, flags, is_finished, trained, project):
    (project / "rewards.py").write_text("raise SystemExit('An export needs no reward.')")
    if not is_finished:
        unfinish(project / name)
    assert "after step 3" in succeed("export", project / name, "out", *flags)
    if name == "lora" and not flags:
        model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(project / "model"), "out")
    else:
        model = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(model(IDS).logits, trained[1][name], rtol=1e-4, atol=1e-4)
    assert ("<s>a: " in AutoTokenizer.from_pretrained("out").chat_template) == (name == "lora")


def test_a_rounded_export_is_not_taken_while_the_checkpoint_is_there(tmp_path):
    run = train(tmp_path / "run", **{"export.dtype": "bf16", "checkpoint.every": 2})
    assert AutoModelForCausalLM.from_pretrained(run.folder / "model").dtype == torch.bfloat16
    succeed("export", run.folder, tmp_path / "out")
    torch.testing.assert_close(
        load_file(tmp_path / "out/model.safetensors"), run.policy.model.state_dict(), rtol=0, atol=0
    )
    succeed("export", run.folder, tmp_path / "out", "--dtype", "fp16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.float16

    unfinish(run.folder)
    assert "was a Python object" in command("export", run.folder, tmp_path / "out").output


def test_a_robots_run_is_exported_and_evaluated(tmp_path):
    task = {"name": "tests.robots.test_episodes:Reaching", "chunk": 3, "width": 16, "eval_starts": 3}
    task |= {"demonstrations": 0, "gif": False}
    run = train_reaching(tmp_path / "run", steps=1, task=task)
    want = load_file(run.folder / "model/model.safetensors")
    after = run.summary["after"]
    unfinish(run.folder)
    succeed("export", run.folder, tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), want, rtol=0, atol=0)
    keys = [f"task.{key}={json.dumps(value)}" for key, value in task.items()]
    (tmp_path / "robot.toml").write_text("\n".join(['algorithm = "simplevla"', *keys]))
    temperature = run.record["settings"]["sampling.temperature"]
    for model in (run.folder, tmp_path / "out"):
        arguments = ["--model", model, "--out", tmp_path / "eval", "--overwrite"]
        succeed("eval", tmp_path / "robot.toml", *arguments, "--set", f"sampling.temperature={temperature}")
        assert Run(tmp_path / "eval").summary["after"] == after


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval config.toml --out full --overwrite", "holds a training run, which would be lost"),
        ("eval config.toml --model ./ful", "Did you mean `full`?"),
        ("eval config.toml --model full --best", "has no best checkpoint"),
        ("eval config.toml --set eval.limit=0", "Nothing is held out"),
        ("export full model", "holds a model that sapwood did not export"),
        ("export full/checkpoints/step-000001 full/model", "holds a run's own weights"),
        ("export full lora/checkpoints/step-000001", "holds a run's own weights"),
        ("export ful out", "Did you mean `full`?"),
        ("export . out", "holds no model"),
        ("export full out --dtype int8", "Choose from: fp32, bf16, fp16"),
        ("export full out --set export.merge=true", "`export.merge` would not change"),
        ("export full/checkpoints/step-000001 out --best", "--best is for a run's folder"),
        ("export lora/checkpoints/step-000001 out --set model=full/model", "does not fit this learner"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, message, project, monkeypatch):
    monkeypatch.chdir(project)
    files = {path: path.read_bytes() for path in project.rglob("[!.]*") if path.is_file()}
    result = command(*arguments.split())
    assert result.exit_code == 1 and message in result.output
    assert files == {path: path.read_bytes() for path in project.rglob("[!.]*") if path.is_file()}


def test_an_evaluation_is_replaced_only_when_asked_and_is_no_run(project):
    arguments = ["eval", project / "config.toml", "--out", "out"]
    succeed(*arguments)
    assert "Pass --overwrite" in command(*arguments).output
    assert "holds an evaluation" in command("train", project / "config.toml", "--out", "out", "--resume").output
    assert "has no weights" in command("export", "out", "model").output


def test_what_the_released_version_stored_is_reported_evaluated_and_exported(tmp_path, monkeypatch):
    project = shutil.copytree(programs.FIXTURES / "project", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    succeed("report", project / "sampled")
    assert "add 5" in (project / "sampled/report.html").read_text()
    assert "after step 2" in succeed("export", project / "sampled", "run")
    for name, model in {"of-run": project / "sampled", "of-export": "run"}.items():
        succeed("eval", project / "config.toml", "--model", model, "--out", name)
    assert texts(tmp_path / "of-run", 2) == texts(tmp_path / "of-export", 0)
    start = load_file(project / "model/model.safetensors")
    assert not load_file("run/model.safetensors")["lm_head.weight"].equal(start["lm_head.weight"])

    assert "--set model=NAME" in command("export", project / "checkpoint-lora", "alone").output
    succeed(
        "export", project / "checkpoint-lora", "alone", "--set", "model=moved/model", "lora.r=2", "lora.lora_alpha=8"
    )
    learner = programs.make_learner(project, "lora")
    learner.load(project / "checkpoint-lora")
    ids = IDS % 8
    exported = sw.load_policy("alone", precision="fp32")
    torch.testing.assert_close(exported.model(ids).logits, learner.policy.model(ids).logits)


def on_each_rank(project):
    greedy = ["--set", "eval.temperature=0", 'data.eval={ all = "eval.jsonl", one = "one.jsonl" }']
    succeed(
        "eval", project / "config.toml", "--model", project / "lora", "--out", project / "out", "--overwrite", *greedy
    )
    succeed("export", project / "full/checkpoints/step-000002", project / "exported")
    return Run(project / "out").eval_samples(3), load_file(project / "exported/model.safetensors")


def test_two_ranks_give_what_one_does(project):
    (project / "one.jsonl").write_text((project / "eval.jsonl").read_text().splitlines()[0])
    want_samples, want_weights = on_each_rank(project)
    want_weights = {name: x.clone() for name, x in want_weights.items()}
    shutil.rmtree(project / "exported")
    for samples, weights in on_ranks(2, on_each_rank, project):
        assert samples == want_samples and [sample["set"] for sample in samples] == ["all"] * 8 + ["one"]
        torch.testing.assert_close(weights, want_weights, rtol=0, atol=0)


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_an_export_never_replaces_the_base_of_its_adapter(flags, project):
    succeed("export", project / "full", "base")
    run = sw.train(model="base", lora={"r": 2}, out="tuned", **ONE_STEP)
    for source in (run.folder, run.folder / "model"):
        assert "were trained from, which would be lost" in command("export", source, "base", *flags).output
    with pytest.raises(ValueError, match="holds the adapter's base model"):
        sw.Learner(run.policy).export("base")
    torch.testing.assert_close(*(load_file(f"{path}/model.safetensors") for path in ("base", project / "full/model")))


def test_a_new_evaluation_leaves_a_model_in_its_folder(project):
    succeed("eval", project / "config.toml", "--out", "out")
    succeed("export", project / "full", "out/model")
    succeed("eval", project / "config.toml", "--model", "out/model", "--out", "out", "--overwrite")
    assert Path("out/model/model.safetensors").exists() and texts(Path("out"), 0) == texts(project / "full", 3)


def test_eval_follows_the_runs_length_and_says_how_it_differs_from_the_runs_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    progress = """
    def progress(completions, trainer_state):
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)
    """
    config = write_project(tmp_path, progress)
    text = config.read_text().replace('eval = "eval.jsonl"', "").replace("letters", "progress")
    config.write_text(text.replace("steps = 3", "epochs = 0.25") + "[eval]\nshare = 0.5\nlimit = 2\n")
    succeed("train", config, "--out", "run", "--set", "checkpoint.every=0", "export.dtype=bf16")
    assert "rounded to bf16" in succeed("export", "run", "wide", "--dtype", "fp32")
    for limit, warnings in {2: ["rounded"], 8: ["rounded", "leak"]}.items():
        succeed("eval", config, "--model", "run", "--out", "out", "--overwrite", "--set", f"eval.limit={limit}")
        assert [line["key"] for line in Run(Path("out")).log("warnings")] == warnings
        assert Run(Path("out")).summary["after"]["reward"] == 1


def test_an_exit_in_a_users_task_is_no_success(project):
    (project / "task.py").write_text(
        "import sys, sapwood\nclass Leaves(sapwood.tasks.Task):\n    def load_policy(self):\n        sys.exit(0)\n"
    )
    result = command("eval", project / "config.toml", "--set", "task.name=task.py:Leaves")
    assert result.exit_code == 1 and "`load_policy`" in result.output and "SystemExit" in result.output


def test_an_override_replaces_the_held_out_sets(project):
    config = project / "config.toml"
    text = config.read_text().replace('"eval.jsonl"', '{ old = "eval.jsonl" }')
    config.write_text(text + "[eval.sets.old]\nn = 2\n")
    succeed("eval", config, "--out", "replaced", "--set", 'data.eval={ new = "eval.jsonl" }', "eval.sets={}")
    succeed("eval", config, "--out", "added", "--set", "data.eval.new=eval.jsonl")
    assert [list(Run(Path(out)).summary["after"]["sets"]) for out in ("replaced", "added")] == [["new"], ["old", "new"]]

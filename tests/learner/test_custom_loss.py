"""`forward_backward_custom`, against the plain reference."""

import copy
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sapwood as sw
from tests.support.mixtures import tiny_mixture, with_routes
from tests.support.models import forests, random_rows, relative_error, tiny_learner, tiny_model
from tests.support.ranks import on_ranks

OUTPUTS = ("log_probs", "entropy", "values")
COLUMNS = ("old_log_probs", "label")


def row_loss(row, log_probs, entropy, values):
    """It is not a sum over tokens, and it reads a column of sapwood's, a text and every output."""
    mask, old = torch.tensor(row["mask"]), torch.tensor(row["old_log_probs"])
    ratio = ((log_probs - old) * mask).sum().div(mask.sum()).exp()
    return len(row["label"]) * ratio + (entropy * values * mask).sum().tanh()


def custom_loss(rows, scores):
    assert set(rows.columns) == {"prompt", "response", "mask", *COLUMNS}
    return sum(map(row_loss, rows, *(scores[name] for name in OUTPUTS)))


def labelled(rows):
    return sw.Rollouts.from_rows(row | {"label": "x" * (1 + number % 3)} for number, row in enumerate(rows))


def plain_result(batch):
    """The loss, the gradient and each row's log-probs."""
    policy = tiny_learner(value_head=True).policy
    scores = sw.reference.score(policy.model, batch, policy.value_head)
    loss = torch.zeros((), requires_grad=True)
    for row, own in zip(batch, scores, strict=True):
        if any(row["mask"]):
            loss = loss + row_loss(row, own["log_probs"], own["entropy"], own["new_values"])
    loss.backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in policy.trainable()}
    log_probs = [own["log_probs"].detach() * torch.tensor(row["mask"]) for row, own in zip(batch, scores, strict=True)]
    return loss.item(), gradients, log_probs


def assert_matches(batch, want, own=slice(None), **learner_settings):
    loss, gradients, log_probs = want
    learner, statistics = tiny_learner(value_head=True, **learner_settings), {}
    metrics = learner.forward_backward_custom(
        batch[own], custom_loss, columns=COLUMNS, outputs=OUTPUTS, statistics=statistics
    )
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-5)
    assert relative_error(learner.gradients(), gradients) < 1e-4
    torch.testing.assert_close(list(statistics["log_probs"]), log_probs[own], atol=1e-4, rtol=0, check_dtype=False)


@settings(max_examples=15)
@given(forests, st.sampled_from([1, 9, 30, 1000]), st.sampled_from(["tree", "packed", "rows"]))
def test_any_split_gives_the_plain_result(rows, max_tokens, layout):
    batch = labelled(rows)
    assert_matches(batch, plain_result(batch), max_tokens=max_tokens, layout=layout)


def match_on_a_rank(batch, want, cut, sequence_parallel):
    own = slice(cut) if sw.distributed.rank() == 0 else slice(cut, None)
    assert_matches(batch, want, own, max_tokens=20, sequence_parallel=sequence_parallel)


@pytest.mark.parametrize(("cut", "sequence_parallel"), [(5, 1), (0, 1), (5, 2)])
def test_columns_travel_with_their_rows_between_two_ranks(cut, sequence_parallel):
    batch = labelled(random_rows(3, 12))
    on_ranks(2, match_on_a_rank, batch, plain_result(batch), cut, sequence_parallel)


def test_a_mean_over_the_rows_of_a_pass_is_refused_and_leaves_no_gradient():
    learner = tiny_learner()
    with pytest.raises(ValueError, match="does not add up over rows"):
        learner.forward_backward_custom(labelled(random_rows(0)), lambda _, s: -torch.cat(s["log_probs"]).mean())
    assert not any(gradient.any() for gradient in learner.gradients().values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"function": sw.losses.PPO()}, "must be a function"),
        ({"function": lambda rows, scores: 1.0}, "not a float"),
        ({"function": lambda rows, scores: scores["log_probs"].padded()}, "not shape"),
        ({"outputs": ["logits"]}, "some of log_probs, entropy, values"),
        ({"outputs": ["values"]}, "value_head=True"),
        ({"columns": "label"}, "list of names"),
        ({"columns": ["weight"]}, "needs the column `weight`"),
        ({"batch": [{"prompt": [1], "response": [2]}], "columns": ["weight"]}, "Expected Rollouts"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    defaults = {"batch": labelled(random_rows(0)), "function": custom_loss}
    with pytest.raises(ValueError, match=message):
        tiny_learner().forward_backward_custom(**defaults | arguments)


def test_routes_are_replayed_and_reported_as_for_a_term():
    batch = sw.Rollouts.from_rows(with_routes(random_rows(0)))
    custom, term = (tiny_learner(tiny_mixture("qwen3_moe"), max_tokens=20) for _ in range(2))
    got = custom.forward_backward_custom(batch, lambda _, scores: -scores["log_probs"].padded().sum())
    want = term.forward_backward(batch, sw.losses.SFT(aggregate="token-sum"))
    assert got["experts/rerouted"] == want["experts/rerouted"] > 0
    assert relative_error(custom.gradients(), term.gradients()) < 1e-4


def test_values_alone_are_those_of_score():
    learner, batch = tiny_learner(value_head=True), labelled(random_rows(0))
    torch.testing.assert_close(list(learner.values(batch)), list(learner.score(batch).values))
    with pytest.raises(ValueError, match="value_head=True"):
        tiny_learner().values(batch)


def test_the_manuals_example_gives_the_plain_gradient(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "own-loop.md").read_text()
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "_custom" in code]
    model, names = tiny_model(), {}
    policy = sw.load_policy(copy.deepcopy(model), precision="fp32")
    monkeypatch.setattr(sw, "load_policy", lambda name: policy, raising=False)
    exec(example, names)
    scores = sw.reference.score(model, names["batch"])
    sum(-0.5 * n * row["log_probs"].sum() / 4 for n, row in enumerate(scores)).backward()
    assert relative_error(names["learner"].gradients(), {n: p.grad for n, p in model.named_parameters()}) < 1e-4

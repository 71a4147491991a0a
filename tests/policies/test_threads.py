"""Threads that use one model take turns, and nothing that is swapped reaches another model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import sapwood as sw
from tests.support.models import random_rows, tiny_learner, tiny_model

BATCH = sw.Rollouts.from_rows(random_rows(3, 10, 20))
IDS = torch.tensor([[1, 2, 3]])


def log_probs(learner):
    return learner.score(BATCH).padded().log_probs


@pytest.mark.parametrize("second", ["the same learner", "another policy", "a reference", "the same configuration"])
def test_two_threads_get_what_one_gets_and_leave_the_models_alone(second):
    model = tiny_model()
    first = tiny_learner(model)
    other = {
        "the same learner": lambda: first,
        "another policy": lambda: tiny_learner(model, layout="rows"),
        "a reference": lambda: sw.Learner(first.policy.reference()),
        "the same configuration": lambda: tiny_learner(AutoModelForCausalLM.from_config(model.config).eval()),
    }[second]()
    learners = [first, other] * 20
    before = [(log_probs(learner), learner.policy.model(IDS).logits) for learner in (first, other)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(log_probs, learners))
    for learner, result, (want, plain) in zip(learners, results, before * 20, strict=True):
        torch.testing.assert_close(result, want)
        assert torch.equal(learner.policy.model(IDS).logits, plain)


def test_a_running_policy_changes_nothing_for_other_models():
    policy, bystander = sw.load_policy(tiny_model()), tiny_model(seed=1)
    names, want = dict(vars(modeling_llama)), bystander(IDS).logits
    with policy.running():
        assert all(value is names[name] for name, value in vars(modeling_llama).items())
        assert torch.equal(bystander(IDS).logits, want)


def test_a_second_thread_waits_until_the_first_has_finished():
    learner, events = tiny_learner(), []
    thread = threading.Thread(target=lambda: events.append(learner.score(BATCH) and "second"))
    with learner.policy.running():
        thread.start()
        thread.join(0.2)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]

"""A user's agent trains through a real server, whose context is shorter than the model's."""

import itertools

import pytest
from openai import BadRequestError, OpenAI

from tests.engines.vllm_servers import FOR_RL, SEEDED, STREAMING, serving
from tests.support.trainer import train
from tests.support.vllm import save_served_model


def test_an_agents_calls_are_sampled_at_the_learners_weights(tmp_path):
    def agent(base_url, api_key, prompt):
        def ask(messages):
            return client.chat.completions.create(model="any", messages=messages, stop="zz").choices[0].message

        with OpenAI(base_url=base_url, api_key=api_key) as client:
            ask([*prompt, ask(prompt), {"role": "user", "content": "again"}])
            with pytest.raises(BadRequestError, match="limit of 255"):
                ask([{"role": "user", "content": "x" * 300}])
        return next(rewards)

    model, rewards = save_served_model(tmp_path / "model"), itertools.count()
    with serving(model, *FOR_RL, *SEEDED, *STREAMING, "--max-model-len", "256") as url:
        settings = {"sampling.sampler": "vllm", "sampling.vllm.url": url, "reward.functions": [], "eval.share": 0}
        lines = train(tmp_path / "run", model=model, agent=agent, **settings).metrics
    assert [(line["agent/failed"], line["sample/turns"]) for line in lines] == [(0, 2)] * 2
    assert all(line["grad_norm"] > 0 and line["sampler/current/max_abs_diff"] < 1e-3 for line in lines)

import json

import numpy as np
import pytest
import torch

from sapwood import Rollouts

ROW = {"prompt": [1, 2], "response": [5]}
ROUTES = [[[0, 3], [2, 1]], [[-1, -1], [300, 1]]]


def test_routes_are_kept_and_saved(tmp_path):
    batch = Rollouts.from_rows([ROW | {"routed_experts": torch.tensor(ROUTES)}, ROW])
    assert not batch.column("routed_experts")[0].flags.writeable
    batch.save(path := tmp_path / "rollouts.jsonl")
    assert json.loads(path.read_text().splitlines()[0])["version"] == 2
    assert Rollouts.load(path)["routed_experts"] == [ROUTES, None]
    assert batch.without("routed_experts").to_rows() == [ROW, ROW]


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([*ROUTES, ROUTES[0]], r"has shape \[3, 2, 2\], but must be \[2, mixture layers, k\]"),
        (ROUTES[0], r"has shape \[2, 2\]"),
        ([ROUTES[0], [[0, 1]]], "as many layers at each position"),
        (np.array(ROUTES, float), "must hold integers"),
        ([ROUTES[0], [[0, 1], [0, 0]]], r"holds \[0, 0\] at position 1, layer 1"),
        ([ROUTES[0], [[-1, 1], [0, 1]]], r"holds \[-1, 1\] at position 1, layer 0"),
        ([ROUTES[0], [[2**16, 1], [0, 1]]], r"holds \[65536, 1\]"),
    ],
)
def test_bad_routes_are_refused(routes, message):
    with pytest.raises(ValueError, match=f"Row 0: `routed_experts` .*{message}"):
        Rollouts.from_rows([ROW | {"routed_experts": routes}])


def test_a_new_prompt_is_checked_against_them():
    with pytest.raises(ValueError, match=r"must be \[1, mixture layers, k\]"):
        Rollouts.from_rows([ROW | {"routed_experts": ROUTES}]).with_columns(prompt=[[1]])


@pytest.mark.parametrize("jagged", [False, True])
def test_verls_routes_lose_their_padding_and_their_dense_layers(jagged):
    # The first row ends in a tool's token, for which nothing was recorded. The second only fills verl's batch.
    attended = torch.tensor([[0, 1, 1, 1, 1, 0], [0, 0, 1, 1, 0, 0]]).bool()
    routes = torch.zeros(2, 6, 3, 2, dtype=torch.uint8)
    routes[0, 1:3, 1:] = torch.tensor([[[0, 3], [2, 1]], [[1, 0], [255, 1]]])
    data = {
        "prompts": torch.tensor([[0, 1, 2], [0, 0, 1]]),
        "responses": torch.tensor([[5, 6, 0], [5, 0, 0]]),
        "response_mask": torch.tensor([[1, 0, 0], [0, 0, 0]]),
        "routed_experts": routes,
    }
    if jagged:
        real = [attended[:, :3], attended[:, 3:], attended[:, 3:], attended]
        for (name, padded), keep in zip(list(data.items()), real, strict=True):
            rows = [row[own] for row, own in zip(padded, keep, strict=True)]
            data[name] = torch.nested.nested_tensor(rows, layout=torch.jagged)
    else:
        data["attention_mask"] = attended
    want = [[[0, 3], [2, 1]], [[1, 0], [255, 1]], [[-1, -1], [-1, -1]]]
    assert Rollouts.from_verl(data, temperature=1.0)["routed_experts"] == [want, None]

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood import ActionTokens

OPENVLA = ActionTokens(31744)
STATISTICS = {
    "q01": [-0.5, 0.1, 0.0],
    "q99": [0.9, 0.3, 1.0],
    "min": [-1, 0, 0],
    "max": [2, 1, 1],
    "mask": [True, True, False],
}


def test_ids_decode_to_openvlas_midpoints():
    edges = np.linspace(-1, 1, 256)
    ids = np.array([0, 31743, *range(31744, 32000), 32000, 32063])
    want = ((edges[:-1] + edges[1:]) / 2)[np.clip(31999 - ids, 0, 254)]
    assert OPENVLA.decode(ids).tolist() == want.tolist()
    assert OPENVLA.decode(torch.tensor(ids)).tolist() == want.tolist()
    assert OPENVLA.encode([-7, -1, 0, 0.999, 1, 7]).tolist() == [31999, 31999, 31872, 31745, 31744, 31744]


@pytest.mark.parametrize(("bounds", "keys"), [("percentiles", ("q01", "q99")), ("extremes", ("min", "max"))])
def test_unscaling_follows_the_statistics_and_their_mask(bounds, keys):
    ids = np.random.default_rng(0).integers(31744, 32000, (5, 4, 3))
    scaled, (low, high) = OPENVLA.decode(ids), (np.array(STATISTICS[key]) for key in keys)
    want = np.where(STATISTICS["mask"], 0.5 * (scaled + 1) * (high - low + 1e-8) + low, scaled)
    np.testing.assert_array_equal(ActionTokens.from_statistics(STATISTICS, bounds=bounds).decode(ids), want)


def test_liberos_gripper_is_inverted_and_binary():
    actions = ActionTokens.from_statistics(STATISTICS, gripper="libero")
    learned = OPENVLA.encode([[0, 0, opening] for opening in (0, 0.45, 0.55, 1)])
    assert actions.decode(learned)[:, -1].tolist() == [1, 1, -1, -1]
    assert actions.encode([[0, 0.2, 1], [0, 0.2, -1]])[:, -1].tolist() == learned[[0, 3], -1].tolist()


@given(st.integers(2, 1000), st.floats(-5, 5), st.floats(0, 5), st.floats(0, 1))
def test_an_action_comes_back_within_half_a_bin(bins, low, span, share):
    actions = ActionTokens(7, bins, low=[low], high=[low + span])
    ids = actions.encode([low + share * span])
    assert ids[0] in actions.ids
    assert abs(actions.decode(ids)[0] - low - share * span) <= span / (bins - 1) / 2 + 1e-7


def test_settings_survive_a_file_whose_version_is_checked(tmp_path):
    actions = ActionTokens.from_statistics(STATISTICS, gripper="libero", chunk=np.int64(8), state_dim=8)
    actions.save(tmp_path)
    assert {ActionTokens.load(tmp_path)} == {actions}
    (tmp_path / "actions.json").write_text(json.dumps({"version": 2, "first_id": 0}))
    with pytest.raises(ValueError, match=r"actions\.json: it has version 2"):
        ActionTokens.load(tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ActionTokens(-1), "first_id"),
        (lambda: ActionTokens(0, 1), "bins"),
        (lambda: ActionTokens(0, chunk=2.5), "chunk"),
        (lambda: ActionTokens(0, decoding="diffusion"), "decoding"),
        (lambda: ActionTokens(0, gripper="yes"), "gripper"),
        (lambda: ActionTokens(0, low=[0]), "together"),
        (lambda: ActionTokens(0, low=[1], high=[0]), "exceed"),
        (lambda: ActionTokens(0, low=[0], high=[np.inf]), "`high` holds a value that is not finite"),
        (lambda: ActionTokens(0, low=[0], high=[1], action_dim=2), "`low` has shape"),
        (lambda: ActionTokens(0, decoding="autoregressive", state_dim=2), "state_dim"),
        (lambda: ActionTokens.from_statistics({"action": STATISTICS}), "q01"),
        (lambda: ActionTokens.from_statistics(STATISTICS, state={"q01": ["0"], "q99": ["1"]}), "must hold numbers"),
        (lambda: ActionTokens(0, state_low=[0]), "together"),
        (lambda: ActionTokens(0, statistics="libero_10", low=[0], high=[1]), "not both"),
        (lambda: ActionTokens(0, bounds="extremes"), "`statistics`, which is not given"),
        (lambda: ActionTokens(0, action_dim=2).decode([1, 2, 3, 4]), "last axis"),
        (lambda: OPENVLA.decode([0.5]), "integers"),
        (lambda: OPENVLA.encode([np.nan]), "not finite"),
        (lambda: OPENVLA.tokens_per_call, "action_dim"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()

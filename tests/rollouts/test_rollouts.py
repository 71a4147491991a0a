import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given

from sapwood import Rollouts
from tests.support.models import forests

ROW = {"prompt": [1, 2], "response": [3, 4, 5]}


@given(forests)
def test_rows_come_back_as_they_went_in(rows):
    batch = Rollouts.from_rows(iter(rows))
    assert len(batch) == len(rows)
    assert batch.to_rows() == pickle.loads(pickle.dumps(batch)).to_rows() == rows
    assert Rollouts.concat(batch[:2], batch[2:]).to_rows() == Rollouts.concat([batch]).to_rows() == rows


def test_indexing():
    batch = Rollouts.from_rows(ROW | {"reward": float(number)} for number in range(4))
    assert batch[-1] == ROW | {"reward": 3.0}
    assert batch[[2, 0]]["reward"] == batch[torch.tensor([2, 0])]["reward"] == [2, 0]
    assert batch[np.array([True, False, False, True])]["reward"] == [0, 3]
    assert len(batch[[]]) == 0
    with pytest.raises(KeyError, match="rewards"):
        batch["rewards"]


def test_a_batch_is_cut_off_from_what_it_was_made_of_and_what_it_gives():
    row = {"prompt": np.array([1, 2]), "response": torch.tensor([3]), "advantages": [0.5], "notes": {"tags": ["a"]}}
    batch = Rollouts.from_rows([row])
    for source in (row, batch[0]):
        source["prompt"][0] = source["response"][0] = source["advantages"][0] = 9
        source["notes"]["tags"].append("b")
    batch.with_columns(advantages=[2.0])
    assert batch.to_rows() == [{"prompt": [1, 2], "response": [3], "advantages": [0.5], "notes": {"tags": ["a"]}}]
    for array in (batch.column("prompt")[0], batch.mask, batch.lengths):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("prompt", []),
        ("prompt", None),
        ("prompt", "text"),
        ("prompt", [1, -100]),
        ("prompt", [[1, 2]]),
        ("response", [1.5]),
        ("mask", [1, 1]),
        ("mask", [1, 2, 0]),
        ("advantages", [[1, 1, 1]]),
        ("advantages", [1.0]),
        ("advantages", math.inf),
        ("old_log_probs", -1.0),
        ("old_log_probs", [0, math.nan, 0]),
        ("old_log_probs", [0, [1], 0]),
        ("temperature", -1),
        ("temperature", math.nan),
        ("reward", "good"),
        ("reward", [1, 2, 3]),
        ("group", 1.5),
        ("step", "first"),
        ("media", [1]),
    ],
)
def test_bad_input_names_the_row_and_the_column(column, value):
    with pytest.raises(ValueError, match=f"Row 1: `{column}`"):
        Rollouts.from_rows([ROW, ROW | {column: value}])
    with pytest.raises(ValueError, match=f"Row 1: `{column}`"):
        Rollouts.from_rows([ROW, ROW]).with_columns(**{column: [ROW.get(column), value]})


@pytest.mark.parametrize("values", [[1.0], 1.0, "ab", torch.tensor(1.0)])
def test_a_new_column_needs_one_value_per_row(values):
    with pytest.raises(ValueError, match="one value per row"):
        Rollouts.from_rows([ROW, ROW]).with_columns(reward=values)


def test_unmasking_junk_is_an_error():
    batch = Rollouts.from_rows([ROW | {"mask": [1, 0, 1], "old_log_probs": [0, math.nan, 0]}])
    with pytest.raises(ValueError, match="Row 0: `old_log_probs`"):
        batch.with_columns(mask=[[1, 1, 1]])


def test_an_episode_is_a_pair_of_group_and_episode():
    ids = [("a", 0), ("b", 0), ("a", 0), ("a", None), ("a", None), (1, 0), ("1", 0)]
    batch = Rollouts.from_rows(ROW | {"group": group, "episode": episode} for group, episode in ids)
    assert batch.groups.tolist() == [0, 1, 0, 0, 0, 2, 3]
    assert batch.episodes.tolist() == [0, 1, 0, 2, 3, 4, 5]


def test_media_are_copied_once_for_equal_neighbours():
    buffer = np.zeros((1, 2), np.float32)

    def rows():
        for value in (1, 1, 2):
            buffer[:] = value
            yield ROW | {"media": {"pixel_values": buffer}}

    batch = Rollouts.from_rows(rows())
    batch[0]["media"]["pixel_values"].zero_()
    assert [media["pixel_values"].tolist() for media in batch["media"]] == [[[1, 1]], [[1, 1]], [[2, 2]]]
    first, second, _ = (media["pixel_values"] for media in batch.column("media"))
    assert first is second

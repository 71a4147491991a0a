import json
import pickle

import numpy as np
import pytest
import torch

from sapwood import Rollouts
from sapwood.rollouts.sampling_mask import MAX_KEPT

ROW = {"prompt": [1], "response": [5, 6, 7], "mask": [1, 0, 1]}
KEPT = [[9, 5], [], [7]]


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_masks_come_back_as_lists(form):
    batch = Rollouts.from_rows([ROW | {"sampling_mask": [form(ids) for ids in KEPT]}, ROW])
    assert batch["sampling_mask"] == [KEPT, None]
    assert batch.to_rows()[0]["sampling_mask"] == KEPT
    assert pickle.loads(pickle.dumps(batch))["sampling_mask"] == [KEPT, None]


def test_a_mask_is_a_read_only_copy():
    top_2 = np.array([[5, 1], [2, 3], [7, 4]], np.int32)
    batch = Rollouts.from_rows([ROW | {"sampling_mask": top_2}])
    top_2[:] = 0
    (kept,) = batch.column("sampling_mask")
    assert kept.tolist() == [[5, 1], [2, 3], [7, 4]]
    assert not kept.ids.flags.writeable and not kept.offsets.flags.writeable


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ([[5], [7]], "has 2 entries, but the response has 3 tokens"),
        ([[5], [], [8, 6]], "leaves out id 7, which is scored token 2"),
        ([[5], [], [7, 3, 7]], "holds id 7 twice at token 2"),
        ([[5], [], [-1, 7]], "holds id -1 at token 2"),
        ([[5, 2**32 + 4], [], [7]], "holds id 4294967300 at token 0"),
        ([[5], [], range(10**12)], "at token 2, and the limit is 1,024"),
        ([5, 6, 7], "token 0 has 5"),
        ([[5], None, [7]], "token 1 has None"),
        ([[5.0], [], [7]], r"token 0 has \[5.0\]"),
        ([[5, [1]], [], [7]], "flat list of integer ids"),
        ([np.ones(8, bool)] * 3, "integer ids"),
        ("abc", "a list of token ids for each response token"),
    ],
)
def test_bad_masks_are_refused(kept, message):
    with pytest.raises(ValueError, match=f"Row 1: `sampling_mask` .*{message}"):
        Rollouts.from_rows([ROW, ROW | {"sampling_mask": kept}])


def test_the_limit_itself_is_allowed():
    batch = Rollouts.from_rows([ROW | {"sampling_mask": [range(MAX_KEPT)] * 3}])
    assert batch["sampling_mask"][0][2] == list(range(MAX_KEPT))


def test_a_new_response_or_mask_is_checked_against_it():
    batch = Rollouts.from_rows([ROW | {"sampling_mask": [[5], [1], [7]]}])
    assert batch.with_columns(mask=[[0, 0, 1]])["sampling_mask"] == [[[5], [1], [7]]]
    with pytest.raises(ValueError, match="leaves out id 6"):
        batch.with_columns(mask=[[1, 1, 1]])
    with pytest.raises(ValueError, match="leaves out id 4"):
        batch.with_columns(response=[[4, 6, 7]])


@pytest.mark.parametrize(("kept", "version"), [(KEPT, 2), (None, 1)])
def test_only_files_with_masks_are_closed_to_readers_of_version_1(tmp_path, kept, version):
    batch, path = Rollouts.from_rows([ROW, ROW | {"sampling_mask": kept}]), tmp_path / "rollouts.jsonl"
    batch.save(path)
    assert json.loads(path.read_text().splitlines()[0])["version"] == version
    assert Rollouts.load(path).to_rows() == batch.to_rows()

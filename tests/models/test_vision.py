"""Vision-language models, against the plain reference to a relative 1e-4 in fp32."""

import copy
from functools import cache

import pytest
import torch

import sapwood as sw
from sapwood.models.structure import vision_tower
from tests.support.models import assert_matches_reference, tiny_learner
from tests.support.vision import CONFIGS, IMAGE, START, VIDEO, image_prompt, image_rows, tiny_vlm

MAIN = ["idefics3", "llava", "qwen2_5_vl", "qwen3_vl"]
LOSS = sw.losses.REINFORCE() - 0.1 * sw.losses.Entropy()


@cache
def policy_of(family, layout="auto"):
    return sw.load_policy(tiny_vlm(family), precision="fp32", layout=layout)


def counting_tower(model):
    calls = []
    return calls, vision_tower(model).register_forward_hook(lambda *_: calls.append(1))


@pytest.mark.parametrize("family", CONFIGS)
def test_rows_keep_their_own_images_and_positions(family):
    policy, rows = policy_of(family), image_rows(family)
    assert policy.layout == "tree"
    assert_matches_reference(sw.Learner(policy), sw.Rollouts.from_rows(rows[::-1]), LOSS)


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.parametrize(("layout", "max_tokens"), [("auto", 3), ("auto", 22), ("packed", 60), ("rows", 99)])
def test_in_any_layout_and_any_passes(family, layout, max_tokens):
    learner = sw.Learner(policy_of(family, layout), max_tokens=max_tokens)
    assert_matches_reference(learner, sw.Rollouts.from_rows(image_rows(family)[:9]), LOSS)


@pytest.mark.parametrize("family", [*MAIN, "gemma3"])
def test_the_reference_is_plain_transformers(family):
    model, (prompt, media), response = policy_of(family).model, image_prompt(family, [2, 1], 0), [3, 4, 5]
    marks = {name: torch.nn.functional.pad(x, (0, 3)) for name, x in media.items() if "type" in name}
    logits = model(input_ids=torch.tensor([prompt + response]), **media | marks).logits[0, -4:-1]
    (got,) = sw.reference.score(
        model, sw.Rollouts.from_rows([{"prompt": prompt, "response": response, "media": media}])
    )
    assert got["log_probs"].tolist() == pytest.approx(logits.log_softmax(-1)[range(3), response].tolist(), abs=1e-5)


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.parametrize("max_tokens", [4096, 10])
def test_the_tower_runs_once_for_equal_images(family, max_tokens):
    policy, rows = policy_of(family), copy.deepcopy(image_rows(family))
    rows = [row | {"media": copy.deepcopy(row["media"])} for row in rows]  # equal, not the same objects
    calls, hook = counting_tower(policy.model)
    with hook:
        sw.Learner(policy, max_tokens=max_tokens).forward_backward(sw.Rollouts.from_rows(rows), LOSS)
    assert len(calls) == 3


def test_the_tower_runs_once_even_where_the_prompt_is_short_beside_the_responses():
    policy, (prompt, media) = policy_of("idefics3"), image_prompt("idefics3", [1], 0)
    batch = sw.Rollouts.from_rows({"prompt": prompt, "response": [token] * 120, "media": media} for token in (3, 4))
    calls, hook = counting_tower(policy.model)
    with hook:
        sw.Learner(policy, max_tokens=200).score(batch)
    assert len(calls) == 1


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_held_prefix_may_end_between_images(family):
    prompt, media = image_prompt(family, [1, 1], 0, before=[1] * 20)
    second = len(prompt) - 6
    rows = [{"prompt": prompt, "response": [3, 4], "media": media, "advantages": 1.0}]
    rows.append(rows[0] | {"prompt": [*prompt[: second - 1], 9, *prompt[second:]], "advantages": -1.0})
    assert prompt[second - 1 : second + 1] == [START, IMAGE]
    assert_matches_reference(sw.Learner(policy_of(family), max_tokens=8), sw.Rollouts.from_rows(rows), LOSS)


@pytest.mark.parametrize(("max_tokens", "again"), [(24, 0), (8, 20)])
def test_a_held_prefix_may_end_among_placeholders(max_tokens, again):
    prompt, media = image_prompt("llava", [1], 0)
    rows = [{"prompt": ids, "response": [3, 4], "media": media} for ids in (prompt, [*prompt[:9], 6, *prompt[9:]])]
    learner = sw.Learner(policy_of("llava"), max_tokens=max_tokens)
    metrics = assert_matches_reference(learner, sw.Rollouts.from_rows(rows), sw.losses.SFT())
    assert metrics["tokens/computed"] == 2 * len(prompt) + 3 - 9 + again


@pytest.mark.parametrize(("family", "layout"), [*((family, "auto") for family in CONFIGS), ("qwen3_vl", "rows")])
def test_with_images(family, layout):
    policy = policy_of(family, layout)
    prompts, media = zip(*(image_prompt(family, sizes, 1) for sizes in ([1, 2], [], [2])), strict=True)
    batch = sw.sample(policy, prompts, media=media, n=2, max_new_tokens=6, temperature=3.0, seed=0, stop=range(3, 7))
    assert [row.get("media") is None for row in batch] == [False, False, True, True, False, False]
    for row, want in zip(batch, sw.Learner(policy).score(batch).log_probs, strict=True):
        assert row["rollout_log_probs"] == pytest.approx(want.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", [*MAIN, "gemma3", "llava_next"])
@pytest.mark.parametrize("change", [-1, 1])
def test_a_wrong_count_of_placeholders_names_the_row_and_both_counts(family, change):
    (prompt, media), learner = image_prompt(family, [1], 0, after=()), sw.Learner(policy_of(family))
    media = {name: x for name, x in media.items() if "type" not in name}
    count, wrong = prompt.count(IMAGE), prompt[:-1] if change < 0 else [*prompt, IMAGE]
    batch = sw.Rollouts.from_rows({"prompt": ids, "response": [3], "media": media} for ids in (prompt, wrong))
    with pytest.raises(ValueError, match=rf"Row 1.* {count} placeholder.* has {count + change}"):
        learner.score(batch)
    with pytest.raises(ValueError, match=rf"Row 1.* {count} placeholder.* has {count + change}"):
        sw.sample(learner.policy, [prompt, wrong], media=[media, media], max_new_tokens=1)


def test_a_prompt_cut_after_the_processor_ran_names_both_counts():
    prompt, media = image_prompt("qwen3_vl", [1], 0, after=())
    batch = sw.Rollouts.from_rows([{"prompt": prompt[:-1], "response": [3], "media": media}])
    with pytest.raises(ValueError, match=r"Row 0.* 4 placeholder.* has 3"):
        sw.Learner(policy_of("qwen3_vl")).score(batch)


@pytest.mark.parametrize("layout", ["auto", "rows"])
def test_a_sampled_placeholder_is_an_ordinary_token(layout):
    model, (prompt, media) = tiny_vlm("llava"), image_prompt("llava", [1], 0)
    model.get_input_embeddings().weight.data[IMAGE] = model.get_input_embeddings().weight.data[9]
    batch = sw.Rollouts.from_rows({"prompt": prompt, "response": [token, 3], "media": media} for token in (9, IMAGE))
    ordinary, placeholder = tiny_learner(model, layout=layout).score(batch).log_probs
    assert placeholder[1].item() == pytest.approx(ordinary[1].item(), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda media: None, "need 0 placeholder tokens, but `prompt` has 4"),
        (lambda media: media | {"image_bound": torch.zeros(1, 2)}, "`image_bound`"),
        (lambda media: media | {"position_ids": torch.zeros(1, 2)}, "`position_ids`"),
        (lambda media: {"pixel_values": media["pixel_values"]}, "`image_grid_thw`"),
        (lambda media: media | {"pixel_values": media["pixel_values"][1:]}, "`image_grid_thw`"),
        (lambda media: media | {"mm_token_type_ids": media["mm_token_type_ids"].roll(1)}, "`mm_token_type_ids`"),
        (lambda media: media | {"attention_mask": media["mm_token_type_ids"]}, "`attention_mask`"),
    ],
)
def test_media_that_do_not_fit_are_refused_by_name(change, message):
    prompt, media = image_prompt("qwen2_5_vl", [1], 0)
    batch = sw.Rollouts.from_rows([{"prompt": prompt, "response": [3], "media": change(media)}])
    with pytest.raises(ValueError, match=f"Row 0.*{message}"):
        sw.Learner(policy_of("qwen2_5_vl")).score(batch)


def test_a_text_model_refuses_media():
    batch = sw.Rollouts.from_rows([{"prompt": [1], "response": [3], "media": {"pixel_values": torch.ones(1)}}])
    with pytest.raises(ValueError, match=r"Row 0.*pixel_values.*only text"):
        tiny_learner().score(batch)


@pytest.mark.parametrize("layout", ["auto", "rows"])
def test_token_types_may_be_left_out_or_come_with_no_image(layout):
    learner, (prompt, media) = sw.Learner(policy_of("qwen3_vl", layout)), image_prompt("qwen3_vl", [2], 0)
    rows = [{"prompt": prompt, "response": [3, 4], "media": media}, {"prompt": [1, 2], "response": [3, 4]}]
    other = [rows[0] | {"media": {name: x for name, x in media.items() if name != "mm_token_type_ids"}}]
    other.append(rows[1] | {"media": {"mm_token_type_ids": torch.zeros(1, 2, dtype=torch.long)}})
    got, want = (learner.score(sw.Rollouts.from_rows(x)).log_probs.padded() for x in (other, rows))
    assert torch.equal(got, want)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_video_beside_an_image(family):
    prompt, media = image_prompt(family, [2], 0)
    prompt += [START, *[VIDEO] * 8, 5] if family == "qwen2_5_vl" else [START, *[VIDEO] * 4, 6] * 2
    del media["mm_token_type_ids"]
    media |= {"pixel_values_videos": torch.randn(32, 24), "video_grid_thw": torch.tensor([[2, 4, 4]])}
    media |= {"second_per_grid_ts": torch.tensor([2.0])} if family == "qwen2_5_vl" else {}
    batch = sw.Rollouts.from_rows({"prompt": prompt, "response": [token, 4, 5], "media": media} for token in (3, 9))
    assert_matches_reference(sw.Learner(policy_of(family)), batch, sw.losses.SFT())


@pytest.mark.parametrize("family", [*MAIN, "gemma3"])
def test_a_frozen_tower_with_activation_checkpointing(family):
    policy = sw.load_policy(tiny_vlm(family), precision="fp32", freeze_vision=True, activation_checkpointing=True)
    assert not any(weight.requires_grad for weight in vision_tower(policy.model).parameters())
    assert len(policy.blocks(vision=False)) == 2 and len(policy.blocks()) == 4
    assert_matches_reference(sw.Learner(policy, max_tokens=20), sw.Rollouts.from_rows(image_rows(family)[:9]), LOSS)

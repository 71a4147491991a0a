"""`sapwood.functional` against plain torch: values and gradients, in float64."""

import math

import pytest
import torch

from sapwood.functional import masked_normalize, scores_from_hidden, scores_from_logits

MASK = torch.tensor([[1, 1, 0, 1], [0, 1, 1, 1]]).bool()
LABELS = torch.tensor([[3, 10, -100, 0], [-100, 5, 5, 1]])


def plain(logits, temperature):
    everything = (logits / temperature[..., None]).log_softmax(-1)
    log_probs = everything.gather(-1, LABELS.clamp(min=0)[..., None])[..., 0]
    return log_probs * MASK, -(everything.exp() * everything).sum(-1) * MASK


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same(fast, slow, inputs):
    upstream = [torch.randn_like(x) for x in slow]  # unequal, so that a backward that ignores them fails
    got, want = ((*y, *torch.autograd.grad(tuple(y), inputs, upstream)) for y in (fast, slow))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-12)


@pytest.mark.parametrize("chunk_tokens", [1, 3, None])
@pytest.mark.parametrize("mask", [MASK, MASK.float(), None])
def test_scores_from_logits(chunk_tokens, mask):
    (logits,), temperature = leaves((2, 4, 11)), torch.rand(2, 4).double() + 0.5
    before = logits.detach().clone()
    fast = scores_from_logits(
        logits, LABELS, mask=mask, temperature=temperature, entropy=True, chunk_tokens=chunk_tokens
    )
    assert_same(fast, plain(logits, temperature), [logits])
    assert torch.equal(logits, before)


@pytest.mark.parametrize("chunk_tokens", [1, 4, None])
def test_scores_from_hidden(chunk_tokens):
    hidden, weight, bias = inputs = leaves((2, 4, 5), (11, 5), (11,))
    shaping = {"bias": bias, "scale": 0.5, "soft_cap": 2.0, "temperature": 0.7}
    fast = scores_from_hidden(hidden, weight, LABELS, entropy=True, chunk_tokens=chunk_tokens, **shaping)
    logits = 2 * ((hidden @ weight.T + bias) * 0.5 / 2).tanh()
    assert_same(fast, plain(logits, torch.tensor(0.7, dtype=torch.float64)), inputs)


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
def test_junk_logits_and_labels_under_the_mask(junk):
    (logits,) = leaves((2, 4, 11))
    fast = scores_from_logits(logits.where(MASK[..., None], junk), LABELS.where(MASK, 999), mask=MASK, entropy=True)
    assert_same(fast, plain(logits, torch.tensor(1.0)), [logits])


def test_nothing_scored_gives_zeros_with_a_zero_gradient():
    hidden, weight = leaves((2, 4, 5), (11, 5))
    nothing = torch.full((2, 4), -100)
    for scores in (scores_from_hidden(hidden, weight, nothing), scores_from_logits(hidden @ weight.T, nothing)):
        assert scores.entropy is None and not scores.log_probs.any()
        assert not torch.autograd.grad(scores.log_probs.sum(), weight)[0].any()


def test_half_precision_logits_are_widened_before_the_temperature():
    logits = torch.tensor([20, 19.875, 15], dtype=torch.bfloat16)
    log_prob = scores_from_logits(logits, torch.tensor(1), temperature=0.7).log_probs
    assert (log_prob.dtype, log_prob.item()) == (torch.float32, pytest.approx(-0.7868, abs=1e-4))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"labels": LABELS + 1 - (LABELS < 0).long()}, r"`labels` at \[0, 1\] is 11"),
        ({"mask": torch.ones(2, 4)}, "is -100, outside"),
        ({"labels": LABELS[:, None]}, "`logits` has shape"),
        ({"labels": LABELS.float()}, "integer"),
        ({"mask": MASK[:1]}, "`mask` has shape"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": torch.ones(4)}, "`temperature` has shape"),
    ],
)
def test_bad_input_is_named(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        scores_from_logits(torch.zeros(2, 4, 11), **{"labels": LABELS} | keywords)


def test_normalising_along_one_axis_and_refusing_nan():
    x = torch.tensor([[1.0, 3.0, 7.0], [5.0, 5.0, math.nan]])
    assert masked_normalize(x, torch.tensor([[1, 1, 0]] * 2), dim=-1, eps=0).tolist() == [[-1, 1, 0], [0, 0, 0]]
    with pytest.raises(ValueError, match="not finite"):
        masked_normalize(x)

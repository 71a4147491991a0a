"""Tiny robot models, SimpleVLA-RL's padded batch with its plain update, and a toy environment."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import sapwood as sw
from tests.support.models import TINY
from tests.support.vision import IMAGE, tiny_vlm

FIRST_ID, BINS, STATE = 16, 16, 3
TEMPERATURE = 1.6
LOSS = sw.losses.PPO(clip_high=0.28, aggregate="episode-mean-token-mean")
DECODINGS = ("parallel", "autoregressive")


class TheirModel(nn.Module):
    """Like OpenVLA, it puts the image's patches into the sequence itself, and cannot take padding."""

    def __init__(self, vocabulary=TINY["vocab_size"]):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.patches, self.places = nn.Embedding(vocabulary, 8), nn.Linear(48, 8), nn.Embedding(128, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, batch_first=True)
        self.head = nn.Linear(8, vocabulary)
        self.rows_seen = 0

    def logits(self, input_ids, attention_mask, pixel_values, state=(), tail=0, causal=False):
        assert attention_mask.all()
        self.rows_seen += len(input_ids)
        words, patches = self.embed(input_ids), self.patches(pixel_values.reshape(len(input_ids), -1, 48))
        x = torch.cat([words[:, :1], patches, *state, words[:, 1:], words.new_zeros(len(words), tail, 8)], 1)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if causal else None
        return self.head(self.layer(x + self.places.weight[: x.shape[1]], mask))


class TheirOpenVLA(TheirModel):
    def forward(self, *, input_ids, attention_mask, pixel_values, use_cache):
        return SimpleNamespace(logits=self.logits(input_ids, attention_mask, pixel_values, causal=True))


class TheirOFT(TheirModel):
    def __init__(self, tokens, **settings):
        super().__init__(**settings)
        self.tokens, self.state = tokens, nn.Linear(STATE, 8)

    def forward(self, *, input_ids, attention_mask, pixel_values, proprio):
        state = [] if proprio is None else [self.state(proprio)[:, None]]
        return self.logits(input_ids, attention_mask, pixel_values, state, self.tokens)[:, -self.tokens :]


def robot(backbone, decoding, tokens=6, *, state=True, settings=None, **keywords):
    """`backbone` is `module` or a family of tiny_vision."""
    if backbone == "module":
        model = TheirOFT(tokens) if decoding == "parallel" else TheirOpenVLA()
    else:
        model = tiny_vlm(backbone)
    state_dim = STATE if state and decoding == "parallel" else None
    actions = sw.ActionTokens(FIRST_ID, BINS, decoding, state_dim=state_dim, **settings or {})
    return sw.load_policy(model, actions=actions, **{"precision": "fp32", "device": "cpu"} | keywords)


def trajectories(decoding, finish=(5, 0, 9, 1, 6), lengths=(5, 3, 9, 5, 2), calls=3, chunk=3, action_dim=2, seed=0):
    """Each call has two cameras, which make 8 placeholders for SmolVLM, and an instruction of one of `lengths`."""
    torch.manual_seed(seed)
    shape = (len(finish), calls, chunk * action_dim)
    responses = torch.randint(FIRST_ID, FIRST_ID + BINS, shape)
    ids = torch.zeros(*shape[:2], 9 + max(lengths), dtype=torch.long)
    for episode, length in enumerate(lengths):
        ids[episode, :, -9 - length :] = torch.cat([torch.tensor([1, *[IMAGE] * 8]), torch.randint(3, 15, (length,))])
    data = {"responses": responses, "pixel_values": torch.randn(*shape[:2], 2, 3, 16, 16)}
    data["input_ids"] = ids if decoding == "parallel" else torch.cat([ids, responses], -1)
    data |= {"attention_mask": data["input_ids"] != 0, "finish_step": torch.tensor(finish)}
    data |= {"proprio": torch.randn(*shape[:2], STATE)} if decoding == "parallel" else {}
    usual = -np.log(BINS if decoding == "parallel" else TINY["vocab_size"])
    return data | {
        "old_log_probs": usual + torch.randn(shape).flatten(1) / 3,
        "advantages": torch.randn(shape).flatten(1),
    }


def as_rollouts(data, decoding, action_dim=2, temperature=TEMPERATURE):
    return sw.Rollouts.from_trajectories(data, action_dim=action_dim, decoding=decoding, temperature=temperature)


def plain_copy(policy):
    """The model and the state's projection, apart from the policy."""
    return copy.deepcopy(policy.model).eval(), copy.deepcopy(getattr(policy, "state_projection", None))


def plain_logits(model, projection, decoding, prompt, response, media):
    """[K, bins or vocabulary] for one call alone, through the model's own forward and whole head."""
    count, media = len(response), dict(media)
    if decoding == "autoregressive":
        ids = torch.tensor([prompt + response])
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), **media, use_cache=False).logits[
            0, -count - 1 : -1
        ]
    if isinstance(model, TheirModel):
        ids = torch.tensor([prompt])
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), **{"proprio": None} | media)[0]
        return logits[:, FIRST_ID : FIRST_ID + BINS]
    slot, state = 1 + max([0, *(at for at, token in enumerate(prompt) if token == IMAGE)]), media.pop("proprio", None)
    prompt = prompt if state is None else [*prompt[:slot], 0, *prompt[slot:]]
    ids = torch.tensor([[*prompt, *[0] * count, TINY["eos_token_id"]]])

    def embed(module, inputs, output):
        output = output.clone()
        output[0, -count - 1 : -1] = 0
        if state is not None:
            output[0, slot] = projection(state[0])
        return output

    media |= {"mm_token_type_ids": (ids == IMAGE).long()} if "mm_token_type_ids" in media else {}
    model.config.get_text_config().is_causal = False
    with model.get_input_embeddings().register_forward_hook(embed):
        logits = model(input_ids=ids, **media, use_cache=False).logits
    return logits[0, -count - 2 : -2, FIRST_ID : FIRST_ID + BINS]


def plain_scores(model, projection, data, decoding):
    """[B, T * K] log-probs and entropies of every padded call."""
    log_probs, entropies = [], []
    for at in np.ndindex(data["responses"].shape[:2]):
        response, ids = data["responses"][at], data["input_ids"][at][data["attention_mask"][at].bool()].tolist()
        prompt = ids if decoding == "parallel" else ids[: -len(response)]
        media = {name: data[name][at][None] for name in ("pixel_values", "proprio") if name in data}
        logits = plain_logits(model, projection, decoding, prompt, response.tolist(), media)
        choices = torch.distributions.Categorical(logits=logits.double() / TEMPERATURE)
        log_probs.append(choices.log_prob(response - (FIRST_ID if decoding == "parallel" else 0)))
        entropies.append(choices.entropy())
    return (torch.cat(x).view(len(data["responses"]), -1) for x in (log_probs, entropies))


def plain_update(policy, data, decoding, action_dim=2, pooled=1):
    """SimpleVLA-RL's loss on the padded batch, with one ratio for each `pooled` tokens, and its gradients."""
    model, projection = plain_copy(policy)
    log_probs, _ = plain_scores(model, projection, data, decoding)
    mask = torch.arange(log_probs.shape[1]) < data["finish_step"][:, None] * action_dim
    log_ratio = ((log_probs - data["old_log_probs"]) * mask).unflatten(1, (-1, pooled)).sum(-1)
    ratio, advantages = log_ratio.exp().repeat_interleave(pooled, 1), data["advantages"]
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.28)) * mask
    loss = (losses.sum(1) / mask.sum(1).clamp(min=1)).sum() / mask.any(1).sum()
    return loss.item(), gradients_of(loss, model, projection)


def gradients_of(loss, model, projection):
    named = dict(model.named_parameters()) | dict(projection.named_parameters("state_projection") if projection else {})
    named = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True))


class Reach(gym.Env):
    """Move a white dot right until it is level with a red one."""

    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, size=16):
        self.size, self.renders, self.actions, self.closed = size, 0, [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.zeros(2), self.np_random.uniform(0.1, 0.9)
        return self._observation(), {}

    def step(self, action):
        self.actions.append(action)
        self.place = (self.place + 0.25 * action).clip(0, 1)
        return self._observation(), 0.0, False, False, {"success": self.place[0] >= self.goal}

    def _observation(self):
        return {"front": self._frame(), "side": self._frame()[::-1], "joints": np.append(self.place, 1.0)}

    def _frame(self):
        frame = np.zeros((self.size, self.size, 3), np.uint8)
        frame[0, int(self.goal * (self.size - 1)), 0] = 255
        frame[tuple((self.place[::-1] * (self.size - 1)).astype(int))] = 255
        return frame

    def render(self):
        self.renders += 1
        return self._frame()

    def close(self):
        self.closed = True


def reach(make=Reach, instruction="reach the dot", **settings):
    defaults = {"name": "reach", "max_steps": 8, "state": "joints", "expert": lambda env, seen: np.array([0.5, 0.0])}
    return sw.robots.Scene(make, instruction, **defaults | settings)


def small_policy(cameras=1, **settings):
    actions = sw.ActionTokens(0, **{"action_dim": 2, "chunk": 3, "state_dim": STATE} | settings)
    return sw.load_policy(sw.robots.SmallVLA(actions, cameras=cameras, width=16), actions=actions, precision="fp32")

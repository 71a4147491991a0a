"""What an episode leaves behind: its rows, its messages and its counts."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sapwood.chat.encoding import Encoder, Prompt
from sapwood.chat.messages import Messages
from sapwood.data.examples import Example
from sapwood.rollouts.media import extend_media

#: A row of `Rollouts`.
Row = dict[str, Any]


class Stretch:
    """One row in the making: a prompt, and the turns and answers that followed it with nothing rewritten."""

    def __init__(self, prompt: Prompt, sampled: Row) -> None:
        self.prompt = prompt
        self.response: list[int] = []
        self.mask: list[bool] = []  # True where the policy wrote the token
        self.truncated = False
        #: Who said what, for showing.
        self.transcript: list[tuple[str, str]] = []
        self._policy_version = sampled["policy_version"]
        # Each is None once a turn has come without it.
        self._per_token: dict[str, list[Any] | None] = {"rollout_log_probs": [], "sampling_mask": []}
        self._routed_experts: np.ndarray | None = None
        self.add_turn(sampled)

    def add_turn(self, sampled: Row) -> None:
        self._extend(sampled["response"], True, sampled)
        self.truncated = bool(sampled.get("truncated"))
        routes, earlier = sampled.get("routed_experts"), self._routed_experts
        if routes is not None and earlier is not None:
            # They cover the earlier turns too, which the sampler may have computed again, through other experts.
            routes = np.concatenate([earlier, routes[len(earlier) :]])
        self._routed_experts = routes

    def add_answer(self, ids: list[int]) -> None:
        self._extend(ids, False, {"rollout_log_probs": [0.0] * len(ids), "sampling_mask": [[]] * len(ids)})

    def _extend(self, ids: list[int], is_sampled: bool, columns: Row) -> None:
        self.response += ids
        self.mask += [is_sampled] * len(ids)
        for name, values in self._per_token.items():
            added = columns.get(name)
            self._per_token[name] = None if values is None or added is None else values + added

    def followed_by(self, ids: list[int]) -> Prompt:
        """All that the model has seen and written, and then `ids`."""
        media = self.prompt.media
        added = self.response + ids
        return Prompt(self.prompt.ids + added, None if media is None else extend_media(media, added))

    def row(self, encoder: Encoder) -> Row:
        row: Row = {
            "prompt": self.prompt.ids,
            "response": self.response,
            "mask": self.mask,
            "rollout_log_probs": self._per_token["rollout_log_probs"],
            "truncated": self.truncated,
            "policy_version": self._policy_version,
            "prompt_text": encoder.text(self.prompt.ids),
            "response_text": self._response_text(),
        }
        optional = {
            "sampling_mask": self._per_token["sampling_mask"],
            "media": self.prompt.media,
            "routed_experts": self._routed_experts,
        }
        return row | {name: value for name, value in optional.items() if value is not None}

    def _response_text(self) -> str:
        if len(self.transcript) == 1:
            return self.transcript[0][1]
        return "\n".join(f"{role}: {text}" for role, text in self.transcript)


@dataclass
class Episode:
    """One attempt at an example. With no `stretches` it is left out."""

    example: Example
    stretches: list[Stretch] = field(default_factory=list)
    #: What followed the prompt, as reward functions get it.
    messages: Messages = field(default_factory=list)
    #: What the environment or the agent itself gave.
    reward: float | None = None
    #: Whether a turn has reached the environment's `step`.
    has_stepped: bool = False
    #: Events such as `tools/calls`, by the name that they are logged under.
    counts: Counter[str] = field(default_factory=Counter)
    #: The last thing that went wrong in it, in words.
    problem: str | None = None

    @property
    def completion_ids(self) -> list[int]:
        return [token for stretch in self.stretches for token in stretch.response]

    @property
    def sampled_ids(self) -> list[int]:
        """The tokens that the policy wrote."""
        pairs = (pair for stretch in self.stretches for pair in zip(stretch.response, stretch.mask, strict=True))
        return [token for token, is_sampled in pairs if is_sampled]


#: The episodes of one example.
Group = list[Episode]

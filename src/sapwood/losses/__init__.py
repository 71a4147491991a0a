"""Objectives. Combine them with `+`, `-` and `*`."""

from sapwood.losses.base import Loss, Term
from sapwood.losses.basic import PPO, SFT, Entropy
from sapwood.losses.tokens import Tokens

__all__ = ["PPO", "SFT", "Entropy", "Loss", "Term", "Tokens"]

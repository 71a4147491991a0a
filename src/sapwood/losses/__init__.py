"""Objectives. Combine them with `+`, `-` and `*`."""

from sapwood.losses.balancing import Balancing
from sapwood.losses.base import Loss, Term
from sapwood.losses.clipped import GMPO, GSPO, PPO, SAPO, DecoupledPPO, ImportanceSampling
from sapwood.losses.covariance import ClipCov, KLCov
from sapwood.losses.critic import Value
from sapwood.losses.entropy import Entropy
from sapwood.losses.kl import KL, AdaptiveKL
from sapwood.losses.names import NAMED
from sapwood.losses.reinforce import CISPO, DPPO, DRO, OPMD, REC, REINFORCE, SPPO, TOPR
from sapwood.losses.supervised import CHORD, DPO, SFT
from sapwood.losses.tokens import Tokens

__all__ = [
    "CHORD",
    "CISPO",
    "DPO",
    "DPPO",
    "DRO",
    "GMPO",
    "GSPO",
    "KL",
    "NAMED",
    "OPMD",
    "PPO",
    "REC",
    "REINFORCE",
    "SAPO",
    "SFT",
    "SPPO",
    "TOPR",
    "AdaptiveKL",
    "Balancing",
    "ClipCov",
    "DecoupledPPO",
    "Entropy",
    "ImportanceSampling",
    "KLCov",
    "Loss",
    "Term",
    "Tokens",
    "Value",
]

"""Models, as the learner and the sampler see them."""

from sapwood.policies.base import Features, Policy, Request
from sapwood.policies.loading import load_policy

__all__ = ["Features", "Policy", "Request", "load_policy"]

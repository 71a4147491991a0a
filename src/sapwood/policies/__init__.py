"""Models, as the learner and the sampler see them."""

from sapwood.exports import on_first_use
from sapwood.models.features import Features
from sapwood.policies.base import Policy, require_policy
from sapwood.policies.scoring import Request

__all__ = ["Features", "Policy", "Request", "require_policy"]
# Programs import it from here too. sapwood's own code does not.
__getattr__ = on_first_use(__name__, {"load_policy": "sapwood.loading:load_policy"})

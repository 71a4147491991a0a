from sapwood.rollouts.batch import Rollouts

__all__ = ["Rollouts"]

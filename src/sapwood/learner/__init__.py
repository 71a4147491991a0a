from sapwood.learner.learner import Learner
from sapwood.learner.scores import Scores

__all__ = ["Learner", "Scores"]

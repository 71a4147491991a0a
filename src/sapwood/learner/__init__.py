from sapwood.checkpoint.folders import DamagedCheckpoint
from sapwood.learner.learner import Learner
from sapwood.learner.scores import Scores

__all__ = ["DamagedCheckpoint", "Learner", "Scores"]

"""Robot policies in Gymnasium environments."""

from sapwood.policies.robot_small import SmallVLA
from sapwood.robots.acting import Agent
from sapwood.robots.collector import Collector
from sapwood.robots.meta_world import metaworld_scene
from sapwood.robots.scenes import Observation, Scene
from sapwood.robots.task import MetaWorld, RobotTask
from sapwood.rollouts.trajectories import pad_trajectories

__all__ = [
    "Agent",
    "Collector",
    "MetaWorld",
    "Observation",
    "RobotTask",
    "Scene",
    "SmallVLA",
    "metaworld_scene",
    "pad_trajectories",
]

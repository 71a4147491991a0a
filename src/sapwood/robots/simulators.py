"""Where an episode runs. A simulator is asked first and answers later, so that several can work at once."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from sapwood.robots.scenes import Observation, Scene, SceneError, Simulation


@dataclass(frozen=True)
class Progress:
    """An episode after its reset or after a chunk of actions."""

    observation: Observation | None  # None once it has ended, so that no frame is drawn in vain
    steps: int
    succeeded: bool
    total_reward: float  # the environment's own


@dataclass(frozen=True)
class Failure:
    """The simulator raised, died or hung."""

    reason: str


class Simulator(Protocol):
    #: The scene whose environment it has, if any.
    task: str | None

    def begin(self, task: str, start: int) -> None: ...

    def advance(self, actions: np.ndarray) -> None: ...

    def answer(self) -> Progress | Failure:
        """To the last request. It raises SceneError if the scene does not describe its environment."""


class LocalSimulator:
    """One environment of one scene, in this process. It is made when first needed, and made anew after a failure.

    `others` are the simulators whose environments it must not share.
    """

    def __init__(self, scene: Scene, others: list["LocalSimulator"]) -> None:
        self.task: str | None = scene.name
        self._scene, self._others = scene, others
        self._env: Any = None
        self._episode: Simulation
        self._request: Callable[[], None]

    @property
    def env(self) -> Any:
        if self._env is None:
            env = self._scene.make()
            if any(env is other._env for other in self._others if other._env is not None):
                raise SceneError(f"{self.task}: `make` returned the same environment twice. It must build a new one.")
            self._env = env
        return self._env

    def begin(self, task: str, start: int) -> None:
        self._request = partial(self._reset, start)

    def advance(self, actions: np.ndarray) -> None:
        self._request = partial(self._step, actions)

    def answer(self) -> Progress | Failure:
        try:
            self._request()
            episode = self._episode
            observation = None if episode.done else episode.observe()
            return Progress(observation, episode.steps, episode.succeeded, episode.total_reward)
        except SceneError:
            raise
        except (Exception, SystemExit):
            failure = Failure(f"its simulator raised:\n{traceback.format_exc().rstrip()}")
        with suppress(Exception):  # a broken environment may not even close
            self.close()
        return failure

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def _reset(self, start: int) -> None:
        self._episode = Simulation(self._scene, self.env, start)

    def _step(self, actions: np.ndarray) -> None:
        self._episode.advance(actions)

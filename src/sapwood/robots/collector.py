"""Episodes from environments stepped side by side."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sapwood.distributed import gathered
from sapwood.policies import Policy
from sapwood.robots.acting import Agent, EncodeObservation
from sapwood.robots.scenes import Observation, Scene, Simulation
from sapwood.rollouts import Rollouts
from sapwood.rollouts.ids import fresh_ids


@dataclass
class _Attempt:
    """One episode of a group: waiting, running or done."""

    task: str
    start: int
    group: int
    number: int
    rows: list[dict[str, Any]] = field(default_factory=list)


class Collector:
    """Runs a policy in up to `copies` environments of each scene, which are made when first needed and kept.

    Every episode of a group must begin with the same observation. For cameras or sensors that are noisy whatever the
    seed, pass `check_starts=False`. Under torchrun every rank calls `collect`, with its own starts, possibly none.
    """

    def __init__(
        self,
        policy: Policy,
        scenes: Sequence[Scene],
        *,
        encode: EncodeObservation | None = None,
        copies: int = 8,
        check_starts: bool = True,
    ) -> None:
        self.agent = Agent(policy, encode)
        self.scenes = {scene.name: scene for scene in scenes}
        if len(self.scenes) < len(scenes):
            raise ValueError(f"Each scene needs a `name` of its own, but they are {[scene.name for scene in scenes]}.")
        if copies < 1:
            raise ValueError(f"`copies` must be 1 or more, not {copies}.")
        self._copies, self._check_starts = copies, check_starts
        self._envs: dict[tuple[str, int], Any] = {}

    def collect(
        self, starts: Sequence[tuple[str, int]], *, n: int = 1, temperature: float = 1.0, seed: int | None = None
    ) -> Rollouts:
        """A group of `n` episodes for each (scene's name, seed for `reset`), in order. Each policy call is a row.

        Every row carries its episode's `reward`, which is 1 for success and else 0, its `task` and its `start`.
        """
        with gathered(self.agent.policy):
            if n < 1:
                raise ValueError(f"`n` must be 1 or more, not {n}.")
            attempts = [
                _Attempt(self._scene(task).name, int(start), group, number)
                for (task, start), group in zip(starts, fresh_ids(len(starts)), strict=True)
                for number in range(n)
            ]
            self._run(attempts, temperature, seed)
        return Rollouts.from_rows(row for attempt in attempts for row in attempt.rows)

    def _run(self, attempts: list[_Attempt], temperature: float, seed: int | None) -> None:
        waiting = {task: deque(attempt for attempt in attempts if attempt.task == task) for task in self.scenes}
        running: dict[tuple[str, int], tuple[_Attempt, Simulation]] = {}
        first_views: dict[int, Observation] = {}
        seeds = np.random.default_rng(seed)
        while running or any(waiting.values()):
            self._fill(running, waiting)
            observations = [self._observe(*pair, first_views) for pair in running.values()]
            call_seed = None if seed is None else int(seeds.integers(2**31))
            calls = self.agent.sample(observations, temperature=temperature, seed=call_seed)
            for slot, row, actions in zip(list(running), calls, self.agent.decode(calls), strict=True):
                attempt, episode = running[slot]
                row.pop("truncated", None)  # an action has a fixed number of tokens
                attempt.rows.append(row | {"mask": _first(episode.advance(actions), actions)})
                if episode.done:
                    attempt.rows = list(_labelled(attempt, episode))
                    del running[slot]

    def demonstrate(self, task: str, start: int) -> Rollouts:
        """One episode by the scene's `expert`, for `losses.SFT`: a row for every step, with the chunk that follows."""
        scene = self._scene(task)
        if scene.expert is None:
            raise ValueError(f"The scene {task!r} has no `expert` to demonstrate it.")
        episode, attempt = Simulation(scene, self._env((task, 0)), start), _Attempt(task, start, fresh_ids(1)[0], 0)
        actions = []
        while not episode.done:
            attempt.rows.append(self.agent.inputs(episode.observe()))
            actions.append(np.array(scene.expert(episode.env, episode.raw)))
            episode.advance(actions[-1][None])
        chunk = self.agent.actions.chunk
        ids = self.agent.actions.encode(actions + actions[-1:] * (chunk - 1))
        for step, row in enumerate(attempt.rows):
            row.update(response=ids[step : step + chunk].ravel(), mask=_first(len(actions) - step, ids[:chunk]))
        return Rollouts.from_rows(_labelled(attempt, episode))

    def replay(self, calls: Rollouts) -> Iterator[Simulation]:
        """Repeats one collected episode, pausing at its start and after each step: to film it, say."""
        task, start = calls.column("task")[0], calls.column("start")[0]
        yield (episode := Simulation(self._scene(task), self._env((task, 0)), start))
        for action in np.concatenate(self.agent.decode(calls)):
            if not episode.done:
                episode.advance(action[None])
                yield episode

    def close(self) -> None:
        """Closes the environments. Leaving a `with` block does this too."""
        while self._envs:
            self._envs.popitem()[1].close()

    def __enter__(self) -> Collector:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _scene(self, task: str) -> Scene:
        if task not in self.scenes:
            raise ValueError(f"No scene is named {task!r}. There are: {', '.join(self.scenes)}.")
        return self.scenes[task]

    def _env(self, slot: tuple[str, int]) -> Any:
        if slot not in self._envs:
            env = self.scenes[slot[0]].make()
            if any(env is other for other in self._envs.values()):
                raise ValueError(f"{slot[0]}: `make` returned the same environment twice. It must build a new one.")
            self._envs[slot] = env
        return self._envs[slot]

    def _fill(
        self, running: dict[tuple[str, int], tuple[_Attempt, Simulation]], waiting: dict[str, deque[_Attempt]]
    ) -> None:
        for task, queue in waiting.items():
            for slot in ((task, copy) for copy in range(self._copies)):
                if queue and slot not in running:
                    attempt = queue.popleft()
                    running[slot] = attempt, Simulation(self.scenes[task], self._env(slot), attempt.start)

    def _observe(self, attempt: _Attempt, episode: Simulation, first_views: dict[int, Observation]) -> Observation:
        seen = episode.observe()
        if self._check_starts and not episode.steps and not _alike(seen, first_views.setdefault(attempt.group, seen)):
            raise ValueError(
                f"{attempt.task}: two resets with seed {attempt.start} gave different observations, so a group's "
                "episodes cannot be compared. Make `reset` obey its seed; if the sensors are noisy, pass "
                "`check_starts=False`."
            )
        return seen


def _alike(one: Observation, other: Observation) -> bool:
    pairs = zip([*one.images, one.state], [*other.images, other.state], strict=True)
    return one.instruction == other.instruction and all(np.array_equal(a, b) for a, b in pairs)  # type: ignore[arg-type]


def _first(count: int, chunk: np.ndarray) -> np.ndarray:
    """The mask over a [chunk, A] array's tokens that scores its first `count` actions."""
    return np.arange(chunk.size) < count * chunk.shape[1]


def _labelled(attempt: _Attempt, episode: Simulation) -> Iterator[dict[str, Any]]:
    labels = {"group": attempt.group, "episode": attempt.number, "task": attempt.task, "start": attempt.start}
    for step, row in enumerate(attempt.rows):
        yield row | labels | {"step": step, "reward": float(episode.succeeded)}

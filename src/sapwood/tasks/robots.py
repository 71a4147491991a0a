"""The task behind `sapwood train metaworld`: clone from a demonstration of each scene, then reinforce."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from sapwood import losses
from sapwood.config import Config, Section
from sapwood.config.schema import Count, Positive, Whole
from sapwood.distributed import rank, together
from sapwood.learner import Learner
from sapwood.loading import load_policy
from sapwood.policies import Policy
from sapwood.policies.actions import ActionTokens
from sapwood.robots.collector import Collector
from sapwood.robots.film import film, stack
from sapwood.robots.meta_world import metaworld_scene
from sapwood.robots.scenes import Scene, Simulation
from sapwood.robots.small_vla import SmallVLA
from sapwood.rollouts import Rollouts
from sapwood.tasks.base import Draw, Outcome, Task

_FIRST_HELD_OUT_START = 2**32  # the starts of training and demonstrations are below it
_EXPERT_TRIES = 10


class RobotOptions(Section):
    chunk: Count = 8
    copies: Count = 8
    eval_starts: Whole = 40
    demonstrations: Whole = 1
    clone_steps: Whole = 400
    clone_rows: Count = 32
    clone_lr: Positive = 2e-3
    gif: bool = True
    # For the built-in policy.
    width: Count = 128
    spread: Positive = 0.35
    # For a `model` that is not yet a robot policy.
    first_id: Whole | None = None
    decoding: Literal["parallel", "autoregressive"] = "parallel"


class RobotTask(Task):
    """Trains on the scenes that a subclass returns from `scenes`. The reward is success."""

    Options = RobotOptions
    measure = "success"

    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__(config, folder)
        self._scenes = self.scenes()
        self._names = [scene.name for scene in self._scenes]
        self._collector: Collector | None = None

    def scenes(self) -> list[Scene]:
        """The scenes to train on. Each draw takes its starts from them in turn."""
        raise NotImplementedError

    def picture(self, episode: Simulation) -> np.ndarray:
        """[height, width, 3] a frame for the GIF."""
        return episode.observe().images[0]

    def load_policy(self) -> Policy:
        """`model` as a robot policy or, with no `model`, a new `SmallVLA` that fits the first scene."""
        options, settings = self.options, self.config.policy_options()
        if self.config.model is not None and options.first_id is None:
            policy = super().load_policy()
            if policy.actions is None:
                raise ValueError(
                    "`model` is not a robot policy. Set `task.first_id` to the first of its 256 action ids."
                )
            return policy
        env = self._scenes[0].make()
        observation = Simulation(self._scenes[0], env, 0).observe()
        space = env.action_space
        env.close()
        if not hasattr(space, "low"):
            raise ValueError(f"{self._names[0]} must take continuous actions, in a `Box`, not {space}.")
        state = observation.state if options.decoding == "parallel" else None
        actions = ActionTokens(
            options.first_id or 0,
            decoding=options.decoding,
            chunk=options.chunk,
            low=space.low,
            high=space.high,
            state_dim=None if state is None else len(state),
        )
        if self.config.model is not None:
            source = self.config.project.local_or_hub(self.config.model, "model")
            return load_policy(source, actions=actions, **settings)
        shape = {"cameras": len(observation.images), "width": options.width, "spread": options.spread}
        return load_policy(SmallVLA(actions, seed=self.seed("weights"), **shape), actions=actions, **settings)

    def warm_up(self, policy: Policy) -> None:
        """Clones `task.demonstrations` episodes of each scene's expert, for `task.clone_steps` steps."""
        options = self.options
        if not options.demonstrations or not options.clone_steps:
            return
        with together():
            wanted = [(name, number) for name in self._names for number in range(options.demonstrations)]
            demonstrations = Rollouts.concat([self._demonstration(policy, name, number) for name, number in wanted])
        frozen_prefixes: tuple[str, ...] = ()
        if isinstance(policy.model, SmallVLA):
            frames = torch.cat([media["pixel_values"] for media in demonstrations.column("media")])
            if not policy.model.sight.weight.any():  # a trained one goes on as it is
                policy.model.calibrate(frames)
            # One start cannot show how a motion depends on where things are, so that is left to reinforcement.
            if options.demonstrations == 1 and policy.model.state is not None:
                frozen_prefixes = ("sight.",)

        def optimizer(parameters: list[tuple[str, torch.nn.Parameter]]) -> torch.optim.Optimizer:
            learning = [(name, parameter) for name, parameter in parameters if not name.startswith(frozen_prefixes)]
            return torch.optim.AdamW(learning, lr=options.clone_lr, weight_decay=0.0)

        learner = Learner(
            policy,
            optimizer=optimizer,
            scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.clone_steps),
            **self.config.update.learner_options(),
        )
        generator = np.random.default_rng(self.seed("clone"))
        for _ in range(options.clone_steps):
            rows = generator.permutation(len(demonstrations))[: options.clone_rows].tolist()
            learner.forward_backward(demonstrations[self.share(rows)], losses.SFT())
            learner.optim_step()

    def collect(self, learner: Learner, draw: Draw) -> Rollouts:
        """`sampling.n` episodes from each of this rank's starts, with a row for each call of the policy."""
        sampling = self.config.sampling
        groups = range(draw.index * sampling.prompts, (draw.index + 1) * sampling.prompts)
        starts = [(self._names[group % len(self._names)], self.seed("start", group)) for group in self.share(groups)]
        return self._episodes(learner.policy, starts, sampling.n, "train", draw.index)

    def evaluate(self, learner: Learner, step: int) -> list[Outcome]:
        """The success of episodes from `task.eval_starts` held-out starts of each scene."""
        starts = [
            (name, _FIRST_HELD_OUT_START + index) for index in range(self.options.eval_starts) for name in self._names
        ]
        calls = self._episodes(learner.policy, list(self.share(starts)), self.config.eval.n, "eval")
        if step == 0:
            self._film(learner.policy, "before")
        first_calls = [row for row in calls if row["step"] == 0]  # one for each episode
        return [Outcome(row["reward"], category=row["task"], prompt=row["task"]) for row in first_calls]

    def finish(self, learner: Learner) -> None:
        """Writes the GIFs, if `task.gif` is set, and closes the simulators."""
        self._film(learner.policy, "after")
        parts = [self.folder / f"{name}.gif" for name in ("before", "after")]
        with together():
            if self.options.gif and rank() == 0 and all(part.exists() for part in parts):
                stack(parts, self.folder / "before_after.gif")
        if self._collector is not None:
            self._collector.close()

    def _collector_for(self, policy: Policy) -> Collector:
        if self._collector is None or self._collector.agent.policy is not policy:
            self._collector = Collector(policy, self._scenes, copies=self.options.copies)
        return self._collector

    def _episodes(self, policy: Policy, starts: list[tuple[str, int]], n: int, *keys: int | str) -> Rollouts:
        temperature, seed = self.config.sampling.temperature, self.seed(*keys)
        return self._collector_for(policy).collect(starts, n=n, temperature=temperature, seed=seed)

    def _demonstration(self, policy: Policy, name: str, number: int) -> Rollouts:
        for attempt in range(_EXPERT_TRIES):
            rows = self._collector_for(policy).demonstrate(name, self.seed("demonstration", name, number, attempt))
            if rows.column("reward")[0]:
                return rows
        raise ValueError(f"The expert of {name} failed {_EXPERT_TRIES} times in {len(rows)} steps. Raise `max_steps`.")

    def _film(self, policy: Policy, label: str) -> None:
        """The first held-out start of each scene, however it goes."""
        if not self.options.gif:
            return
        # Every rank samples, as a sharded policy needs them all, but only the first has episodes.
        starts = [(name, _FIRST_HELD_OUT_START) for name in self._names] if rank() == 0 else []
        calls = self._episodes(policy, starts, 1, "film")
        if rank() == 0:
            collector = self._collector_for(policy)
            replays = [collector.replay(calls[calls.episodes == episode]) for episode in range(len(starts))]
            film(replays, self.picture, label, self.folder / f"{label}.gif")


class MetaWorld(RobotTask):
    """The Meta-World tasks named by `task.tasks`, seen through `task.cameras`."""

    class Options(RobotOptions):
        tasks: list[str] = Field(["faucet-open", "faucet-close", "drawer-close"], min_length=1)
        cameras: list[str] = Field(["topview"], min_length=1)
        size: int = Field(64, ge=16, le=1024)
        max_steps: Count = 44
        repeat: Count = 2

    def scenes(self) -> list[Scene]:
        view = self.options.model_dump(include={"cameras", "size", "max_steps", "repeat"})
        return [metaworld_scene(name, **view) for name in self.options.tasks]

    def picture(self, episode: Simulation) -> np.ndarray:
        return episode.env.photograph(["corner4"], 176, show_arm=True)[0]

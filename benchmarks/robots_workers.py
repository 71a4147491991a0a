"""Collecting from eight environments that sleep 30 ms a step: in one process, and with eight workers.

    python benchmarks/robots_workers.py [--steps 64] [--repeats 2]

Both must give the same rows. The first time with workers includes starting them.
"""

import argparse
import time
from types import SimpleNamespace

import numpy as np

import sapwood as sw

ENVIRONMENTS, SLEEP_SECONDS = 8, 0.03


class Sleeper:
    action_space = SimpleNamespace(shape=(2,), dtype=np.float32)

    def reset(self, *, seed):
        self.brightness = seed
        return {}, {}

    def step(self, action):
        time.sleep(SLEEP_SECONDS)
        self.brightness += action[0]
        return {}, 0.0, False, False, {"success": False}

    def render(self):
        return np.full((64, 64, 3), int(self.brightness) % 256, np.uint8)

    def close(self):
        pass


def timed(policy, scene, workers, repeats):
    """The seconds of each collection, and the last one's rows."""
    seconds = []
    with sw.robots.Collector(policy, [scene], copies=ENVIRONMENTS, workers=workers) as collector:
        for _ in range(repeats):
            began = time.perf_counter()
            batch = collector.collect([(scene.name, 100)], n=ENVIRONMENTS, seed=0)
            seconds.append(time.perf_counter() - began)
    return seconds, batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    actions = sw.ActionTokens(0, action_dim=2, chunk=8)
    policy = sw.load_policy(sw.robots.SmallVLA(actions), actions=actions, precision="fp32", device="cpu")
    scene = sw.robots.Scene(Sleeper, "wait", max_steps=options.steps)

    (alone,), want = timed(policy, scene, 0, 1)
    times, got = timed(policy, scene, ENVIRONMENTS, options.repeats)
    print(f"one process: {alone:.2f} s")
    for number, seconds in enumerate(times, 1):
        print(f"{ENVIRONMENTS} workers, collection {number}: {seconds:.2f} s, {alone / seconds:.1f}x")
    if got["response"] != want["response"]:
        raise SystemExit("The rows differ.")


if __name__ == "__main__":
    main()

"""Stand-ins for what LIBERO needs: its package, or only the meshes and textures that the real package lacks."""

import numpy as np
from PIL import Image

ASSET_FOLDERS = ("scenes", "articulated_objects", "stable_scanned_objects", "stable_hope_objects", "turbosquid_objects")

_PACKAGE = """
from pathlib import Path

def get_assets_path():
    return Path(__file__).parent / "assets"
"""
_BENCHMARK = """
from types import SimpleNamespace
import numpy as np

class Suite:
    get_num_tasks = lambda self: 2
    get_task = lambda self, number: SimpleNamespace(name=f"cube_{number}", language="pick up the cube")
    get_task_init_states = lambda self, number: np.linspace(0, 1, 50)[:, None]
    get_task_bddl_file_path = lambda self, number: f"cube_{number}.bddl"

def get_benchmark_dict():
    return {"libero_10": Suite}
"""
_ENVS = """
from types import SimpleNamespace
import numpy as np

class OffScreenRenderEnv:
    '''After its ten idle steps, it succeeds if the hand's first move is forwards.'''

    def __init__(self, *, bddl_file_name, use_camera_obs, **settings):
        assert not use_camera_obs
        context = SimpleNamespace(gl_ctx=SimpleNamespace(make_current=lambda: None))
        model = SimpleNamespace(camera_names=["agentview", "robot0_eye_in_hand"])
        self.sim = SimpleNamespace(render=self.render, model=model, _render_context_offscreen=context)
        self.seed, self.reset, self.close, self.steps = np.random.seed, np.random.rand, lambda: None, 0

    def set_init_state(self, state):
        self.state = state

    def step(self, action):
        self.steps += 1
        assert len(action) == 7 and action[-1] in (-1, 1) and (self.steps > 10 or action == [0] * 6 + [-1])
        hand = {"eef_pos": self.state.repeat(3), "eef_quat": np.array([1.0, 0, 0, 0]), "gripper_qpos": np.zeros(2)}
        succeeded = self.steps == 11 and action[0] > 0
        return {f"robot0_{name}": x for name, x in hand.items()}, float(succeeded), succeeded, {}

    def render(self, *, camera_name, width, height):
        return np.full((height, width, 3), int(255 * self.state[0]), np.uint8)
"""


def write_package(folder):
    """With `folder` on the path, `libero.libero` is a package with the few names that sapwood uses."""
    package = folder / "libero" / "libero"
    for name in ASSET_FOLDERS:
        (package / "assets" / name).mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    for name, text in {"__init__": _PACKAGE, "benchmark": _BENCHMARK, "envs": _ENVS}.items():
        (package / f"{name}.py").write_text(text)
    return package


_FLOOR = """
<mujoco>
  <asset>
    <texture name="texplane" type="2d" file="./floor.png"/>
    <texture name="tex-wall" type="2d" file="./wall.png"/>
    <material name="floor" texture="texplane"/>
  </asset>
  <worldbody>
    <body name="floor"><geom name="floor" type="plane" size="3 3 0.1" group="1" material="floor"/></body>
    <light pos="1 1 3" dir="-0.2 -0.2 -1" castshadow="false"/>
  </worldbody>
</mujoco>
"""
_BOX = """
<mujoco>
  <worldbody>
    <body>
      <body name="object">
        <geom type="box" size="0.02 0.02 0.02" group="0"/>
        <geom type="box" size="0.02 0.02 0.02" group="1" rgba="1 0 0 1" contype="0" conaffinity="0"/>
        <site name="contain_region" type="box" size="0.03 0.03 0.03" pos="0 0 0.05" quat="1 0 0 0" rgba="0 0 0 0"/>
      </body>
      <site name="bottom_site" pos="0 0 -0.02"/>
      <site name="top_site" pos="0 0 0.02"/>
      <site name="horizontal_radius_site" pos="0.02 0.02 0"/>
    </body>
  </worldbody>
</mujoco>
"""


def write_assets(folder):
    """A floor, and a red box for each object of the first task of `libero_object`."""
    for name in ASSET_FOLDERS:
        (folder / name).mkdir(parents=True)
    (folder / "scenes" / "libero_floor_base_style.xml").write_text(_FLOOR)
    tiles = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    for name in ("light-gray-floor-tile", "light-gray-plaster"):
        Image.fromarray(tiles).save(folder / "scenes" / f"{name}.png")
    groceries = ("alphabet_soup", "salad_dressing", "cream_cheese", "milk", "tomato_sauce", "butter")
    for path in [folder / "stable_scanned_objects/basket", *(folder / "stable_hope_objects" / x for x in groceries)]:
        path.mkdir()
        (path / f"{path.name}.xml").write_text(_BOX)

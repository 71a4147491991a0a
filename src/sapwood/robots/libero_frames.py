"""What LIBERO's frames went through on their way into OpenVLA's training data, without TensorFlow."""

import io
import math

import numpy as np

from sapwood.errors import require

_SIZE = 224
_CROPPED_AREA = 0.9
_JPEG = {"format": "JPEG", "quality": 95, "subsampling": "4:2:0"}  # TensorFlow's defaults


def prepare_frame(frame: np.ndarray, center_crop: bool = True) -> np.ndarray:
    """uint8 [224, 224, 3] from a frame as MuJoCo draws it: turned round, stored as JPEG, resized and cropped."""
    pillow = require("PIL.Image", "robots", "LIBERO")
    stored = io.BytesIO()
    pillow.fromarray(frame[::-1, ::-1]).save(stored, **_JPEG)
    return resize_frame(np.asarray(pillow.open(stored)), center_crop)


def resize_frame(frame: np.ndarray, center_crop: bool) -> np.ndarray:
    pillow = require("PIL.Image", "robots", "LIBERO")
    # In floats, since Pillow would round and clip bytes between its two passes.
    channels = [channel.convert("F") for channel in pillow.fromarray(frame).split()]
    resized = np.stack([channel.resize((_SIZE, _SIZE), pillow.Resampling.LANCZOS) for channel in channels], axis=-1)
    image = resized.round().clip(0, 255).astype(np.uint8)
    return _crop(image) if center_crop else image


def _crop(image: np.ndarray) -> np.ndarray:
    """Its middle, stretched back to the full size by linear interpolation between the centres of pixels."""
    margin = (1 - math.sqrt(_CROPPED_AREA)) / 2
    places = np.linspace(margin, 1 - margin, _SIZE) * (_SIZE - 1)
    before = places.astype(np.int64)
    share = (places - before)[:, None, None]
    values = image / 255
    for _ in range(2):  # the rows, and then the columns
        values = (values[before] * (1 - share) + values[before + 1] * share).swapaxes(0, 1)
    return (values * 255.5).astype(np.uint8, order="C")  # this is how TensorFlow makes bytes

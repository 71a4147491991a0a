"""From the host to the device, without waiting for the device."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """An array is copied. A tensor that is on the device already is returned as it is."""
    tensor = array if isinstance(array, Tensor) else torch.tensor(array, device="cpu")
    if device.type == "cuda" and tensor.is_cpu:
        # From pageable memory even a `non_blocking` copy may wait for all the work that is queued.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

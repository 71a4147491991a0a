"""vLLM's vision models import torchvision, whose wheel has its compiled operations only for a CUDA build of torch.

None of them is called, but the import fails unless these are declared. Python runs this file in every process.
"""

import torch

for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

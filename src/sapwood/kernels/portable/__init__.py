"""Each operation in plain PyTorch. It runs on any device, and the fast kernels are checked against it."""

"""Every operation that has a fast kernel: its name, its portable code, its first-use check, and its kernels."""

from sapwood.kernels import checks
from sapwood.kernels.cpu import entries as cpu
from sapwood.kernels.dispatch import Operation
from sapwood.kernels.gpu import entries as gpu
from sapwood.kernels.portable import attention, layers, products, softmax

ATTENTION = Operation("attention", attention.portable_attention, checks.attention, cpu.ATTENTION, gpu.ATTENTION)
SOFTMAX = Operation("softmax", softmax.Softmax, checks.softmax, cpu.SOFTMAX, gpu.SOFTMAX)
PRODUCT = Operation("product", products.product, checks.product, cpu.PRODUCT)
ADD_PRODUCT = Operation("add_product", products.add_product, checks.add_product, cpu.ADD_PRODUCT, gpu.ADD_PRODUCT)
RMS_NORM = Operation("rms_norm", layers.rms_norm, checks.rms_norm, cpu.RMS_NORM, gpu.RMS_NORM)
SWIGLU = Operation("swiglu", layers.swiglu, checks.swiglu, cpu.SWIGLU, gpu.SWIGLU)
ROTATE = Operation("rotate", layers.rotate, checks.rotate, cpu.ROTATE, gpu.ROTATE)

"""The Triton kernels: on the GPU if there is one, else in Triton's interpreter."""

from conversation.model.device import pick_device


def triton_kernels(pretended=None, faults=()):
    """With the tiles of the `pretended` GPU, if one is given."""
    from conversation.kernels.cuda.kernel_set import TritonKernels
    from conversation.kernels.cuda.launch import Launcher
    from conversation.kernels.cuda.tiles import Gpu
    from tests.support.sanitizer import Sanitizer

    device = pick_device()
    real = Gpu.of(device)
    launch = Launcher(real.capability, real.overlaps) if device.type == "cuda" else Sanitizer()
    return TritonKernels(pretended or real, faults, launch)

"""One device API over CUDA, CANN, ROCm and the CPU, for users' own scripts. See docs/vendors.md.

``checks`` is the conformance kit's part that runs on a device. It imports torch, ``core`` and TCCL's library, and
neither the agent nor the trainer.
"""

from uniorch.device.chip import Chip, Fallback, attach

__all__ = ["Chip", "Fallback", "attach"]

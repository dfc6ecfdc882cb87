"""In the campaign's workers: paces the passes, so that all jobs' leave room on two cores, and hangs one on request."""

import os
import sys
import threading
import time
from pathlib import Path

PAUSE_SECONDS = 0.012 * int(os.environ.get("CAMPAIGN_JOBS", 1))
# A projection that is narrower than this is one of LoRA's, and is not paced.
LEAST_WIDTH = 8


def hook_passes():
    while "uniorch.train.trainer" not in sys.modules:
        time.sleep(0.1)
    import torch

    request = Path(os.environ["CAMPAIGN_HANGS"], str(os.getpid()))

    def before(module, inputs):
        if isinstance(module, torch.nn.Linear) and min(module.weight.shape) >= LEAST_WIDTH:
            time.sleep(PAUSE_SECONDS)
            while request.exists():
                time.sleep(1)

    torch.nn.modules.module.register_module_forward_pre_hook(before)


if "uniorch.train.worker" in sys.orig_argv:
    threading.Thread(target=hook_passes, daemon=True).start()

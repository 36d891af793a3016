"""SB3's `set_random_seed`."""

import random
import sys

import numpy as np

from rollwright.settings import checks
from rollwright.settings.declaration import checked


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seed `random` and `np.random`; and PyTorch, if the program has imported it.

    Args:
        seed: Below 2³².
        using_cuda: Also have PyTorch's cuDNN choose deterministic algorithms.
    """
    seed = checked("seed", seed, checks.count(0, 2**32 - 1))
    random.seed(seed)
    np.random.seed(seed)
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)
        if using_cuda:
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False

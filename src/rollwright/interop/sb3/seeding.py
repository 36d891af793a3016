"""SB3's `set_random_seed`."""

import random
import sys

import numpy as np

from rollwright.envs.host.seeding import seed_later_seeds
from rollwright.settings import checks
from rollwright.settings.declaration import checked


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seed `random`, `np.random`, PyTorch if it is imported, and whatever is later given no seed.

    Args:
        seed: Below 2³².
        using_cuda: Also have PyTorch's cuDNN choose deterministic algorithms.
    """
    seed = checked("seed", seed, checks.count(0, 2**32 - 1))
    seed_later_seeds(seed)
    random.seed(seed)
    np.random.seed(seed)
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)
        if using_cuda:
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False

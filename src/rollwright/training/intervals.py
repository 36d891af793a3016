"""Things that happen every so many total steps, while the count rises by `n_envs` at a time."""


def steps_to_next(step: int, every: int, n_envs: int) -> int:
    """Steps of each environment from this count until the next multiple of `every`."""
    return -((step % every - every) // n_envs)


def has_just_passed(step: int, every: int, n_envs: int) -> bool:
    """Whether this count is the first at or after a multiple of `every`."""
    return step % every < n_envs

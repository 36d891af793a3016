"""Deep reinforcement learning that you extend instead of fork."""

import lazy_loader

from rollwright.compilation.interpreter import importing as _importing
from rollwright.envs import tasks as _tasks

# Names load on first use, so that `--help` and workers never import JAX. `__init__.pyi` lists them.
_find, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_tasks.register()


def __getattr__(name: str) -> object:
    if name != "__version__":
        return _importing(_find, name)
    from importlib import metadata  # noqa: PLC0415 - it is slow to import

    return metadata.version("rollwright")

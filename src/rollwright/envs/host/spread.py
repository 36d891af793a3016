"""Slow environments, spread over the cores: this process steps some, and workers the rest.

It is for environments that are known to share nothing with the program, so that it cannot tell.
Threads would take less memory, but ale-py's emulator holds Python's lock. Its threaded vector does
not, but starts its games in other ways than the protocols do.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from rollwright.envs.base import blaming
from rollwright.envs.host.processes import ProcessEnvs
from rollwright.envs.host.separate import Requests, SingleEnv
from rollwright.envs.host.wrappers import attribute, innermost, is_a

_LEAST_SHARE = 4  # environments, for a process to be worth its memory


def processes_for(n_envs: int, cores: int) -> int:
    """Among how many to spread these environments, this one included."""
    return max(min(cores, n_envs // _LEAST_SHARE), 1)


class SpreadEnvs(ProcessEnvs):
    """Gives what `SerialEnvs` would."""

    backend = "gymnasium"

    def __init__(self, first: Any, factory: Callable[[], Any], n_envs: int, processes: int) -> None:
        ends = [n_envs * index // processes for index in range(processes + 1)]
        self._own_share, *shares = itertools.starmap(range, itertools.pairwise(ends))
        self._make, self._own = factory, {0: SingleEnv(first)}
        super().__init__(factory, n_envs, shares)

    def _draw_seed(self) -> int:
        return 0  # a draw would make the program's own depend on the count of cores

    def _meanwhile(self, method: str, requests: Requests) -> dict[int, Any]:
        answers = {}
        for index in filter(requests.__contains__, self._own_share):
            with blaming(index):
                if index not in self._own:
                    self._own[index] = SingleEnv(self._make())
                answers[index] = getattr(self._own[index], method)(*requests[index])
        return answers

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        first = self._own[0].env
        if name == "get_wrapper_attr" and args and _stays(like := attribute(first, args[0], None)):
            return [self._attribute(index, args[0], like) for index in indices]
        return super().call(name, indices, *args, **kwargs)

    def _attribute(self, index: int, name: str, like: Any) -> Any:
        if index in self._own:
            return attribute(self._own[index].env, name)
        return _Remote(functools.partial(self._reach, index), (name,), like)

    def _reach(self, index: int, path: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        return self._ask("call", {index: (".".join(path), args, kwargs)})[0]

    def sources(self) -> Sequence[Any]:
        return [layer for single in self._own.values() for layer in innermost(single.env)]

    def close(self) -> None:
        super().close()
        for single in self._own.values():
            single.env.close()


def _stays(value: Any) -> bool:
    """Whether a copy of this attribute could not stand for it."""
    return callable(value) or isinstance(value, gymnasium.Env) or is_a(value, "ALEInterface")


class _Remote:
    """Stands for an attribute that stays in a worker, and is `like` the first environment's."""

    def __init__(self, reach: Callable[..., Any], path: tuple[str, ...], like: Any) -> None:
        vars(self).update(_reach=reach, _path=path, _like=like)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._reach(self._path, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as `copy` asks, of one that is not yet whole
            raise AttributeError(name)
        path, like = (*self._path, name), getattr(self._like, name)
        return _Remote(self._reach, path, like) if _stays(like) else self._reach(path)

    def __setattr__(self, name: str, value: Any) -> None:
        self._reach((*self._path, "__setattr__"), name, value)

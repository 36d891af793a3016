"""One run on several devices: each has a share of the environments, and of every minibatch.

Between calls the parameters rest on the first device, so nothing else need know of the others.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rollwright.compilation.sharing import shared
from rollwright.errors import SettingError
from rollwright.experience.compiled_collector import Collector
from rollwright.experience.transition import Transition
from rollwright.learners.actor_critic import ActorCriticLearner
from rollwright.learners.learner import Learner
from rollwright.maths.sharding import DEVICES
from rollwright.training.fused import DONATED, Call, Collected, Fused, Givens, Updated


@shared(2, DONATED)
def _advance(fused: Fused, mesh: Mesh, *arguments: Any) -> tuple[Collected, Updated]:
    return fused.advance(*arguments)


class Devices:
    """`count` of them, from `first` on. Refuses what cannot be shared evenly among them."""

    def __init__(self, first: Any, count: int, learner: Learner, n_envs: int) -> None:
        if not isinstance(learner, ActorCriticLearner):
            raise SettingError(
                f"n_devices={count} shares out whole rollouts, which PPO and A2C learn from, but "
                f"{type(learner).__name__.removesuffix('Learner')} cannot. Give each device "
                "seeds of its own instead, with --seeds."
            )
        for what, size in {"n_envs": n_envs, **learner.batch_sizes(n_envs)}.items():
            if size % count:
                raise SettingError(f"{what} ({size}) must be a multiple of n_devices ({count}).")
        present = jax.local_devices(backend=first.platform)
        chosen = present[present.index(first) :][:count]
        if len(chosen) < count:
            forcing = f" To split the CPU, set JAX_NUM_CPU_DEVICES={count} before Python starts."
            raise SettingError(
                f"n_devices is {count}, but JAX has {len(chosen)} from {first.platform}:{first.id}"
                f" on. Give a lower n_devices.{forcing if first.platform == 'cpu' else ''}"
            )
        self._first, self.mesh = first, Mesh(np.array(chosen), (DEVICES,))

    def advance(self, fused: Fused, call: Call) -> tuple[Collected, Updated]:
        """`Fused.advance`. The environments stay spread over the devices."""
        collector, givens = call.collector, call.givens
        episodes, memory = self._put((collector.episodes, collector.memory), DEVICES)
        origins, rollout, acting = self._put(
            (collector.origins, collector.rollout, givens.acting), None, DEVICES
        )
        clock, cursor, state, update, variables = self._put(
            (collector.clock, collector.cursor, call.state, givens.update, givens.variables)
        )
        call = call._replace(
            state=state,
            collector=Collector(origins, clock, cursor, episodes, memory, rollout),
            givens=Givens(acting, update, variables),
        )
        with jax.set_mesh(self.mesh):
            collected, updated = _advance(fused, self.mesh, *call)
        return collected, updated._replace(state=jax.device_put(updated.state, self._first))

    def update(
        self, update: Callable[..., Any], arrays: Any, numbers: Any, rollout: Transition, key: Any
    ) -> Any:
        """The host driver's compiled update, on a rollout that Python has collected."""
        arrays, rollout = self._put(arrays), self._put(rollout, None, DEVICES)
        with jax.set_mesh(self.mesh):
            arrays, *rest = update(arrays, None, numbers, rollout, key)
        return jax.device_put(arrays, self._first), *rest

    def _put(self, tree: Any, *axes: str | None) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec(*axes)))

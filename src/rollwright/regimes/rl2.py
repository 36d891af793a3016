"""RL² (Duan et al. 2016; Wang et al. 2016): a recurrent policy that learns a task in its memory."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rollwright import registry
from rollwright.agents.policy import batch_shape
from rollwright.agents.regime import Regime
from rollwright.envs.base import EnvBatch
from rollwright.envs.opening import EnvSpec
from rollwright.envs.trials import Family, Trials, feedback
from rollwright.envs.vec_env import VecEnv
from rollwright.errors import SettingError, SpaceError, spell_checked
from rollwright.learners.base import ReplayLearner
from rollwright.maths.layout import Layout
from rollwright.settings.networks import POLICIES
from rollwright.settings.regimes import RL2Settings


class RL2(Regime):
    """Train on trials: `episodes_per_trial` episodes of one task, which memory and returns span.

    In the log and in evaluations, an episode is a whole trial. It also takes the settings of its
    `learner`.

    Args:
        policy: One with a memory, such as "MlpGruPolicy".
        tasks: A function from a JAX key or a seed to an environment; a list of environments; or
            an environment, or its id, that has `sample_task`.
    """

    algorithm = "rl2"
    settings_class = RL2Settings
    regime_settings: RL2Settings

    def __init__(self, policy: str | None, tasks: Any, **settings: Any) -> None:
        own, _ = self.settings_class.taken_from(settings)
        kind = registry.learner_class(self.settings_class(**own).learner)
        if issubclass(kind, ReplayLearner):  # first, since its settings would refuse the policy
            raise SettingError(
                f"RL2 learns in a memory that spans each trial, but {kind.__name__} learns from "
                "steps that are drawn from a replay. Choose a learner that learns from rollouts."
            )
        if isinstance(policy, str) and policy in POLICIES and POLICIES[policy].core is None:
            stem = policy.removesuffix("Policy")
            raise SettingError(
                f"RL2 learns in its memory, which {policy} lacks. "
                f"Use {stem}GruPolicy or {stem}LstmPolicy."
            )
        super().__init__(policy, tasks, **settings)
        if not jax.tree.leaves(self.deterministic_policy()[1]):
            raise SettingError(
                f"RL2 learns in its memory, which {type(self.get_learner()).__name__} lacks here. "
                "Use a policy such as MlpGruPolicy, or write initial_memory in your own learner."
            )

    def open_envs(self, source: EnvSpec, n_envs: int | None, backend: str) -> EnvBatch:
        return Trials(Family(*source), self.regime_settings.episodes_per_trial).open(
            n_envs, backend
        )

    def evaluation_env(
        self, env: Any, env_kwargs: Mapping[str, Any], render_mode: str | None
    ) -> EnvSpec:
        """A family, or one task: an environment object, or a list of one."""
        source = self.source_for(env, env_kwargs)
        if isinstance(env, VecEnv) and env._batch.spec is not None:
            source = env._batch.spec
        elif hasattr(env, "num_envs"):
            raise SettingError("RL2 makes its own vector of trials. Pass the family, or one task.")
        elif env is not None and hasattr(env, "step") and not isinstance(env, type):
            source = EnvSpec(_always(env), source.env_kwargs)
        return EnvSpec(Trials(Family(*source), self.regime_settings.episodes_per_trial), {})

    @spell_checked
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        reward: Any = None,
        done: Any = False,
    ) -> tuple[Any, Any]:
        """The action for a task's observation, given the last step's `reward` and `done` flag.

        Pass `state` back in for a whole trial. `episode_start` marks the start of a new trial.
        An observation of `get_env()` holds the reward and the flag already.
        """
        if isinstance(observation, Mapping) and observation.keys() == {"observation", "feedback"}:
            if reward is not None or np.any(done):
                raise SettingError("This observation holds the reward and the done flag already.")
            return super().predict(observation, state, episode_start, deterministic, action_masks)
        actions = self.spaces.action
        of_task = Layout(self.observation_space["observation"], "observation")
        batch = batch_shape(of_task, observation, self.get_learner().critic_only)
        memory, seen = None, np.zeros((*batch, *self.observation_space["feedback"].shape))
        if state is not None:
            starts = np.asarray(False if episode_start is None else episode_start, bool)
            if reward is None and not starts.all():
                raise SettingError("Within a trial, predict needs the last step's reward=.")
            try:
                reward, done, starts = (
                    np.broadcast_to(np.squeeze(value), batch)
                    for value in (0.0 if reward is None else reward, done, starts)
                )
                memory, seen = state["memory"], feedback(actions, state["action"], reward, done)
            except (ValueError, KeyError, IndexError, TypeError):
                raise SpaceError(
                    "Cannot predict: state must be what predict returned, and reward, done and "
                    "episode_start need one entry for each observation."
                ) from None
            seen = seen * ~starts[..., None]
        whole = {"observation": observation, "feedback": seen}
        action, memory = super().predict(whole, memory, episode_start, deterministic, action_masks)
        return action, {"memory": memory, "action": action}


def _always(env: Any) -> Any:
    """The family of one task. Each trial needs a copy of its own."""
    return lambda seed: copy.copy(env) if hasattr(env, "advance") else copy.deepcopy(env)

"""From SB3's file, an environment and whatever the caller supplies, to an engine."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollwright.agents.keywords import seed_for, split_settings
from rollwright.agents.loading import building
from rollwright.agents.overrides import Requests, space_for
from rollwright.envs.base import EnvBatch
from rollwright.errors import SettingError, StorageError
from rollwright.interop.sb3 import settings as translated
from rollwright.interop.sb3 import spaces
from rollwright.interop.sb3.archive import MASKABLE, read
from rollwright.interop.sb3.extractors import OwnExtractor
from rollwright.interop.sb3.weights import Translation, restored
from rollwright.learners.base import Learner, refuse_restart
from rollwright.maths.layout import Layout, Spaces
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import checked
from rollwright.settings.networks import EncoderSettings
from rollwright.settings.plain import holds_code
from rollwright.storage.checkpoint import Checkpoint, Target, interpreting
from rollwright.storage.trees import by_name, from_named, to_named
from rollwright.training.engine import Engine
from rollwright.training.progress import Progress

__all__ = ["read", "restore"]

_MOST_DIRECTIONS = 1024  # of ARS, each as large as the weights. Its file holds none
_ROLES = ("observation", "action")
_EXTRACTOR, _TEMPERATURE = "features_extractor_class", "networks.log_ent_coef"


def restore(
    saved: Checkpoint,
    path: Target,
    learner_class: type[Learner],
    envs: EnvBatch | None,
    given: Mapping[str, Any],
) -> tuple[Engine, set[str]]:
    """The engine, and the names of the settings that training would need to be told."""
    requests, given = Requests.taken_from(given, learner_class, saved)
    if requests.force_reset is False:
        warnings.warn("SB3 pickles the open episodes, so new ones start anyway.", stacklevel=2)
    for_learner, for_agent = split_settings(learner_class, given)
    asked = checked("policy_kwargs", for_learner.pop("policy_kwargs", None), checks.keywords)
    data, algorithm = saved.manifest["data"], saved.manifest["algorithm"]
    with interpreting(path):
        layouts = _spaces(saved, envs, requests.spaces)
        values, unknown = translated.of_learner(data, learner_class)
        options = translated.of_policy(saved.manifest, asked)
        shared = options.get("share_features_extractor", algorithm in translated.ON_POLICY)
        seen, done = (spaces.described(data[f"{role}_space"]) for role in _ROLES)
        chosen = EncoderSettings.check_field(_EXTRACTOR, options.get(_EXTRACTOR))
        extractor = OwnExtractor(layouts.observation, options) if callable(chosen) else None

        def translate(tensors: Any) -> Translation:
            return Translation(
                tensors, layouts.observation, seen, done, shared=shared, extractor=extractor
            ).of(algorithm)

        weights, run = translate(saved.parts["weights"]), _counters(data)
    translated.check_provenance(data, path, for_agent.get("normalize"), envs and envs.given, seen)
    for_agent["normalize"], moments = translated.of_normalizer(
        for_agent.get("normalize"), layouts[0]
    )
    keeps_optimizer = translated.make_way(values, options, data, for_learner)
    is_linear = "ARSLinearPolicy" in str(data["policy_class"].get("__init__"))
    weights.policy = "LinearPolicy" if is_linear else weights.policy
    values |= {"policy": weights.policy, "policy_kwargs": weights.shape | options}
    settings = AgentSettings(**translated.of_agent(data) | for_agent)
    copies = _MOST_DIRECTIONS if algorithm == "ars" else 2
    with building(saved, path, blames_file=not holds_code(given), copies=copies):
        learner = learner_class(**values | for_learner)
        engine = Engine(learner, settings, layouts, seed_for(settings))

    _refuse_other_starts(learner, data, asked, for_learner)

    arrays = {f"networks.{name}": array for name, array in weights.arrays.items()}
    if "ent_coef" in for_learner:  # SAC's temperature may be learned no longer, or only from now
        fresh, learned = by_name(engine.state.policy), arrays.pop(_TEMPERATURE, None)
        if _TEMPERATURE in fresh:
            arrays[_TEMPERATURE] = fresh[_TEMPERATURE] if learned is None else learned
    if algorithm == "ars":  # a new generation starts around those weights
        fresh = by_name(engine.state.policy)
        arrays = {name: fresh[name] for name in fresh if name.startswith("networks.")} | arrays
    arrays |= {f"normalizer.{name}": array for name, array in moments.items()}
    try:
        policy = from_named(engine.state.policy, arrays)
    except StorageError as error:
        raise SettingError(f"SB3's weights do not fit these settings. {error}") from None
    with interpreting(path):
        state = _in_phase(engine.state.learner, learner, data)
        if keeps_optimizer and "optimizer_class" not in asked:
            state = restored(
                state, policy.networks, saved, lambda tensors: translate(tensors).arrays, extractor
            )
    engine.put(engine.state._replace(policy=policy, learner=state))
    # MaskablePPO's file does not say whether its masks were on.
    is_maskable = data["policy_class"].get("__module__") == MASKABLE
    engine.run, engine.inputs.masks = run, None if is_maskable else False
    run.replay_is_lost = engine.strategy.off_policy
    return engine, unknown - for_learner.keys()


def _refuse_other_starts(
    learner: Any, data: Mapping[str, Any], asked: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    if names := asked.keys() & {"log_std_init", "ortho_init"}:
        refuse_restart(learner.policy_kwargs.defaults() | data["policy_kwargs"], asked, *names)
    if str(given.get("ent_coef")).startswith("auto_") and isinstance(data["ent_coef"], str):
        refuse_restart(data, given, "ent_coef")


def _spaces(saved: Checkpoint, envs: EnvBatch | None, asked: list[Layout | None]) -> Spaces:
    texts = [saved.manifest["data"][f"{role}_space"] for role in _ROLES]
    if envs is None:
        widest = sum(array.size for array in saved.parts["weights"].values())
        rows = zip(asked, texts, _ROLES, strict=True)
        layouts = Spaces(*(own or Layout(spaces.rebuilt(t, r, widest), r) for own, t, r in rows))
    else:
        layouts = Spaces(*map(space_for, envs.spaces, asked))
    for text, layout, own in zip(texts, layouts, asked, strict=True):
        spaces.require_fit(text, layout, any_bounds=own is not None)
    return layouts


def _counters(data: Mapping[str, Any]) -> Progress:
    names = {
        "num_timesteps": "num_timesteps",
        "total_timesteps": "_total_timesteps",
        "n_updates": "_n_updates",
        "episodes": "_episode_num",
    }
    counts: dict[str, Any] = {ours: int(float(data[theirs])) for ours, theirs in names.items()}
    return Progress.restored({**counts, "recent": []})


def _in_phase(state: Any, learner: Any, data: Mapping[str, Any]) -> Any:
    """With DQN's next copy to its target, and the next step of a delayed actor, due as in SB3."""
    arrays = to_named(state)
    if "since_copy" in arrays:
        steps = data.get("_n_calls", 0) * data["n_envs"]
        arrays["since_copy"] = np.array(int(steps) % learner.target_update_interval)
    for name in arrays.keys() & {"phase", "optimizers.phase"}:
        arrays[name] = np.array(int(data["_n_updates"]) % getattr(learner, "policy_delay", 1))
    return from_named(state, arrays)

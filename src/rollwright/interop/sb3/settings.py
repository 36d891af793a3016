"""Our settings, from the readable text in SB3's file. What is not there is named, not guessed."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollwright.envs.host.sb3 import find_vec_normalize
from rollwright.errors import SettingError
from rollwright.interop.sb3.spaces import Parts, numbers
from rollwright.maths.layout import Layout
from rollwright.settings import checks
from rollwright.settings.agent import Normalization
from rollwright.settings.declaration import Settings, checked, setting
from rollwright.settings.networks import EXTRACTORS
from rollwright.storage.checkpoint import Arrays
from rollwright.training.normalizer import SMALLEST

_UNREADABLE: Any = object()
_CLASS = re.compile(r"<class '(?P<library>torch|stable_baselines3)\.[\w.]*\.(?P<name>\w+)'>")
_SCHEDULES: dict[str, Callable[..., Any]] = {
    r"ConstantSchedule\(val=(\S+)\)": float,
    r"SimpleLinearSchedule\(initial_value=(\S+)\)": lambda start: {"start": float(start)},  # Zoo's
    r"LinearSchedule\(start=(\S+), end=(\S+), end_fraction=(\S+)\)": lambda *values: dict(
        zip(("start", "end", "end_fraction"), map(float, values), strict=True)
    ),
}
_FROM_WEIGHTS = ("net_arch", "n_critics", "features_extractor_kwargs", "use_sde")
_USUAL_BUFFERS = (
    *(None, "stable_baselines3.common.buffers"),
    *("sb3_contrib.common.maskable.buffers", "sb3_contrib.common.recurrent.buffers"),
)
ON_POLICY, SOFT = ("ppo", "a2c", "trpo", "ppo_lstm"), ("sac", "tqc", "crossq")
_GSDE = ("sde_sample_freq", "use_sde_at_warmup", "full_std", "use_expln", "clip_mean")


def of_learner(
    data: Mapping[str, Any], declared: type[Settings]
) -> tuple[dict[str, Any], set[str]]:
    """The values that can be read, all but `policy_kwargs`; and the names of those that cannot."""
    values = {name: data[name] for name in declared.defaults() if name in data}
    values.pop("policy_kwargs", None)
    if values.get("optimize_memory_usage") is False:  # our default changes no result either
        del values["optimize_memory_usage"]
    if "cg_max_steps" in data:  # TRPO's is 0, and unused
        values.pop("max_grad_norm", None)
    for name, value in values.items():
        if isinstance(value, Mapping):
            text = data.get("lr_schedule", {}) if name == "learning_rate" else value
            values[name] = _noise(value) if name == "action_noise" else _schedule(text)
    if "replay" in declared.defaults():
        values["replay"] = _replay(data)
    if "use_rms_prop" in declared.defaults():  # if it was True, SB3 wrote out the optimiser
        values["use_rms_prop"] = False
    if not isinstance(data.get("ent_coef"), str):
        values.pop("target_entropy", None)
    if (module := (data.get("rollout_buffer_class") or {}).get("__module__")) not in _USUAL_BUFFERS:
        warnings.warn(f"The rollout buffer from {module} is code, and stays behind.", stacklevel=2)
    unknown = {name for name, value in values.items() if value is _UNREADABLE}
    return _used({name: values[name] for name in values.keys() - unknown}, data), unknown


def of_agent(data: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that every agent has."""
    values = {name: data.get(name) for name in ("seed", "verbose")}
    values["stats_window_size"] = data.get("_stats_window_size")
    return {name: value for name, value in values.items() if isinstance(value, int | str)}


def of_policy(manifest: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The `policy_kwargs` that the weights do not show, with the caller's over them."""
    data = manifest["data"]
    values = {
        name: value
        for name, value in data["policy_kwargs"].items()
        if name not in (":type:", *_FROM_WEIGHTS) and value is not None
    }
    if manifest["algorithm"] != "ars" and values.pop("squash_output", False):
        raise SettingError("SB3's agent has squash_output=True, which our PPO, A2C and TRPO lack.")
    if values.pop("lstm_kwargs", None):
        raise SettingError("sb3-contrib's agent has lstm_kwargs, which our LSTM does not take.")
    encoder = values.pop("features_extractor_class", None)
    if encoder is not None and _class_name(encoder) not in EXTRACTORS:
        values |= _of_own_extractor(encoder, data["policy_kwargs"], given)
    if "optimizer_class" in given:
        values.pop("optimizer_kwargs", None)
    else:  # SB3's epsilon depends on which other options were given, so take the one in force
        for group in manifest["optimizers"].values():
            if "eps" in group and "optimizer_kwargs" in values:
                values["optimizer_kwargs"] = {"eps": group["eps"], **values["optimizer_kwargs"]}
        if manifest["algorithm"] in ("crossq", "qrdqn"):  # their defaults hold only if unasked
            for group in list(manifest["optimizers"].values())[:1]:
                used = {name: group[name] for name in ("eps", "betas") if name in group}
                values["optimizer_kwargs"] = used | values.get("optimizer_kwargs", {})
    for name in values.keys() & {"activation_fn", "optimizer_class"} - given.keys():
        if (known := _class_name(values[name])) is None:
            raise SettingError(
                f"SB3's agent has {name}={values[name]}, which is code. Pass ours for it to "
                f"load(), as policy_kwargs={{{name!r}: ...}}."
            )
        values[name] = known
    has_deviation = "Box" in data["action_space"][":type:"] and manifest["algorithm"] not in SOFT
    if not (has_deviation or data.get("use_sde")):
        values.pop("log_std_init", None)
    return _used(values, data) | dict(given)


def make_way(
    values: dict[str, Any],
    options: dict[str, Any],
    data: Mapping[str, Any],
    given: Mapping[str, Any],
) -> bool:
    """Drop what SB3 derived from settings that are now `given`. Is the optimiser still its own?"""
    if not isinstance(given.get("ent_coef", "auto"), str):
        values.pop("target_entropy", None)
    if not given.keys() & {"use_rms_prop", "rms_prop_eps"}:
        return True
    saved = data["policy_kwargs"].get("optimizer_class")
    values["use_rms_prop"] = was_rms_prop = _class_name(saved) == "RMSprop"
    if was_rms_prop:
        options.pop("optimizer_class")
        options.pop("optimizer_kwargs", None)
    return bool(given.get("use_rms_prop", was_rms_prop) == was_rms_prop)


def _of_own_extractor(
    text: Any, saved: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords of a user's own extractor, which the file spells out if they are plain data."""
    name = str(text).rstrip("'>").rpartition(".")[2][:60]
    keywords = saved.get("features_extractor_kwargs") or {}
    wanted = {"features_extractor_class": name}
    if not isinstance(keywords, Mapping):
        wanted["features_extractor_kwargs"] = f"{keywords!s:.300}"
    if any(given.get(key) is None for key in wanted):
        raise SettingError(
            f"SB3's agent has a features extractor of its own, {name}, which is code. Pass it to "
            f"load(), as policy_kwargs=dict({', '.join(map('='.join, wanted.items()))})."
        )
    return {"features_extractor_kwargs": keywords}


def _used(values: dict[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that SB3 ignored, and that we would refuse."""
    return {name: each for name, each in values.items() if data.get("use_sde") or name not in _GSDE}


def _class_name(text: Any) -> str | None:
    found = _CLASS.fullmatch(str(text))
    return found["name"] if found else None


def _schedule(saved: Mapping[str, Any]) -> Any:
    for pattern, build in _SCHEDULES.items():
        if found := re.fullmatch(pattern, str(saved.get("value_schedule"))):
            return build(*found.groups())
    return _UNREADABLE


def _noise(saved: Mapping[str, Any]) -> Any:
    kind = _class_name(saved[":type:"])
    if kind == "VectorizedActionNoise":  # only a Gaussian's printed form has all its parameters
        found = re.fullmatch(
            r"NormalActionNoise\(mu=([^=]*), sigma=([^=]*)\)", saved["_base_noise"]
        )
        return _vectors("normal", mean=found[1], sigma=found[2]) if found else _UNREADABLE
    if kind == "NormalActionNoise":
        return _vectors("normal", mean=saved["_mu"], sigma=saved["_sigma"])
    if kind != "OrnsteinUhlenbeckActionNoise":
        return _UNREADABLE
    names = {"mean": "_mu", "sigma": "_sigma", "initial_noise": "initial_noise"}
    texts = {ours: saved[theirs] for ours, theirs in names.items() if saved[theirs] is not None}
    noise = _vectors("ornstein-uhlenbeck", **texts)
    return (
        noise if noise is _UNREADABLE else {**noise, "theta": saved["_theta"], "dt": saved["_dt"]}
    )


def _vectors(name: str, **texts: Any) -> Any:
    arrays = {key: numbers(text) for key, text in texts.items()}
    return (
        _UNREADABLE if any(each is None for each in arrays.values()) else {"name": name, **arrays}
    )


def _replay(data: Mapping[str, Any]) -> Any:
    module = (data.get("replay_buffer_class") or {}).get("__module__")
    options = dict(data.get("replay_buffer_kwargs") or {})
    options.pop(":type:", None)
    if not options.pop("handle_timeout_termination", True):
        warnings.warn("Unlike in SB3's agent, timeouts will bootstrap.", stacklevel=2)
    if module in _USUAL_BUFFERS:
        return None
    known = {"n_sampled_goal", "goal_selection_strategy"}
    if module != "stable_baselines3.her.her_replay_buffer" or any(
        value for name, value in options.items() if name not in known
    ):
        return _UNREADABLE
    options = {name: options[name] for name in options.keys() & known}
    if "goal_selection_strategy" in options:  # perhaps GoalSelectionStrategy.FUTURE
        options["goal_selection_strategy"] = options["goal_selection_strategy"].split(".")[-1]
    return {"name": "hindsight", **options}


# The statistics of a `VecNormalize`, which SB3 keeps outside its zip

_FORMS = 'a VecNormalize, or {"obs_rms": {"mean": ..., "var": ..., "count": ...}}'


class _Statistics(Normalization):
    """What is read of a `VecNormalize`."""

    obs_rms: Any = None
    ret_rms: Any = None
    epsilon: float = setting(1e-8, checks.number(0), "added to each variance")


def check_provenance(
    data: Mapping[str, Any], path: object, given: Any, env: Any, seen: Parts
) -> None:
    """Refuse to feed raw observations to an agent that learned from normalised ones."""
    wrapper, is_off_policy = find_vec_normalize(env), "buffer_size" in data
    if wrapper is not None and given:
        raise SettingError(
            "The agent will normalise for itself: pass the VecNormalize as normalize=, and the "
            "environment inside it as env=."
        )
    if given is not None or wrapper is not None or data.get("_last_original_obs") is None:
        return
    if not is_off_policy:
        raise SettingError(
            f"{path} was trained under VecNormalize, whose statistics are not in the file. "
            f"Pass them to load() as normalize=: {_FORMS}."
        )
    # These agents fill in _last_original_obs with or without the wrapper. But it takes only
    # Boxes, and would have turned an image's space into one of floats.
    if not all(
        part.kind != "Box" or (part.is_bytes and len(part.sizes) == 3) for part in seen.values()
    ):
        raise SettingError(
            f"{path} does not show whether it was trained under VecNormalize. If not, pass "
            "normalize=False to load(), or --no-normalize to the command. If so, pass the "
            f"statistics to load() as normalize=: {_FORMS}."
        )


def of_normalizer(given: Any, layout: Layout) -> tuple[Normalization | bool, Arrays]:
    """Our `normalize` setting, and the normaliser's arrays by name."""
    if given is None or given is False:
        return False, {}
    if isinstance(given, Mapping):
        defaults = {"norm_obs": "obs_rms" in given, "norm_reward": "ret_rms" in given}
        source = _Statistics.coerce(defaults | dict(given))
    elif (wrapper := find_vec_normalize(given)) is not None:
        known = _Statistics.defaults()
        source = _Statistics(
            **{name: each for name, each in vars(wrapper).items() if name in known}
        )
    else:
        raise SettingError(f"normalize must be False, {_FORMS}, got {given!r:.60}.")
    arrays = (
        _moments(source.ret_rms, "ret_rms", "returns", (), source) if source.norm_reward else {}
    )
    for index, leaf in enumerate(layout.leaves if source.norm_obs else ()):
        moments = source.obs_rms
        if leaf.path:
            moments = moments.get(leaf.path[0]) if isinstance(moments, Mapping) else None
        if not (leaf.discrete or leaf.is_image):
            name = leaf.label.replace("observation", "obs_rms", 1)
            arrays |= _moments(moments, name, f"observations.{index}", leaf.shape, source)
            if leaf.is_wide:
                mean = arrays[f"observations.{index}.mean"]
                arrays[f"low_bits.{index}"] = mean - mean.astype(np.float32)
        elif moments is not None:
            raise SettingError(f"There are statistics for {leaf.label}, which we never normalise.")
    return Normalization(
        **{name: getattr(source, name) for name in Normalization.defaults()}
    ), arrays


def _moments(
    moments: Any, name: str, ours: str, shape: tuple[int, ...], source: _Statistics
) -> Arrays:
    fields = moments if isinstance(moments, Mapping) else getattr(moments, "__dict__", {})
    try:
        mean, variance = (np.asarray(fields[key], float) for key in ("mean", "var"))
        count = checked(f"{name}'s count", fields["count"], checks.number(0))
    except (KeyError, TypeError, ValueError, OverflowError):
        raise SettingError(f"{name} needs numbers under mean, var and count.") from None
    if mean.shape != shape or variance.shape != shape:
        raise SettingError(f"{name}'s mean and var must have the shape {shape}.")
    largest = np.max(np.abs([mean, variance]), initial=max(count, source.epsilon))
    if not (largest < np.finfo(np.float32).max / 2 and (variance >= 0).all()):
        raise SettingError(f"{name}'s mean and var must be finite, and var not negative.")
    variance = np.maximum(variance + source.epsilon - SMALLEST, 0)
    return {f"{ours}.mean": mean, f"{ours}.variance": variance, f"{ours}.seen": np.array(count)}

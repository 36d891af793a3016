"""What `load` takes besides settings, under SB3's names; and what other settings do to a file."""

import platform
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NamedTuple

from rollwright.agents import saving
from rollwright.errors import SettingError, SpaceError
from rollwright.learners.base import Learner, ReplayLearner
from rollwright.maths.layout import Layout
from rollwright.networks.translated.encoder import is_transposed
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.off_policy import ReplayClassSettings
from rollwright.settings.plain import to_plain
from rollwright.storage.checkpoint import Arrays, Checkpoint
from rollwright.storage.trees import by_name
from rollwright.training.engine import Engine

_ROLES = ("observation", "action")
KEYWORDS = frozenset(
    {"force_reset", "print_system_info", "lr_schedule", "observation_space", "action_space"}
    | ReplayClassSettings.defaults().keys()
)
"""Those that `Requests` takes."""

_STATISTICS = r"\.normalizer\.(groups\..+\.)?"
_UNPICKLED = "Leave it out: no pickle is opened, so none needs replacing."
_INSTEAD = {
    **dict.fromkeys(
        ("exploration_schedule", "exploration_rate"),
        "Pass exploration_initial_eps, exploration_final_eps and exploration_fraction.",
    ),
    **dict.fromkeys(
        ("num_timesteps", "reset_num_timesteps", "total_timesteps", "_total_timesteps"),
        "Choose how steps are counted with learn(total_timesteps, reset_num_timesteps=).",
    ),
    **dict.fromkeys(
        ("_last_obs", "_last_original_obs", "_last_episode_starts"),
        "To start new episodes, pass force_reset=True.",
    ),
    **dict.fromkeys(("ep_info_buffer", "ep_success_buffer", "rollout_buffer_class"), _UNPICKLED),
    "policy_class": "Pass a features extractor of your own in policy_kwargs, or leave this out.",
    "kwargs": "Pass each setting as a keyword of its own.",
}


def flattened(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `load`, with those in SB3's `custom_objects` among them."""
    given = dict(given)
    objects = checked("custom_objects", given.pop("custom_objects", None), checks.keywords)
    if "lr_schedule" in objects and "clip_range" in objects:
        objects["clip_range"] = _IfTaken(objects["clip_range"])
    values = objects | given
    if "policy_kwargs" in values and values["policy_kwargs"] is None:
        del values["policy_kwargs"]
    for name in sorted(values.keys() & {"features_extractor_class", "features_extractor_kwargs"}):
        options = checked("policy_kwargs", values.get("policy_kwargs"), checks.keywords)
        values["policy_kwargs"] = options | {name: values.pop(name)}
    return values


class _IfTaken(NamedTuple):
    """Scripts replace SB3's pickled schedules alike for every algorithm, even one without this."""

    value: Any


class Requests(NamedTuple):
    """The keywords of `load` that are not settings."""

    force_reset: bool | None
    spaces: list[Layout | None]

    @classmethod
    def taken_from(
        cls, given: Mapping[str, Any], kind: type[Learner], saved: Checkpoint
    ) -> tuple["Requests", dict[str, Any]]:
        """These and the settings, for a learner of this `kind`. Any printing is done here."""
        known = kind.defaults()
        settings = {
            name: value.value if isinstance(value, _IfTaken) else value
            for name, value in given.items()
            if name in known or not isinstance(value, _IfTaken)
        }
        if unread := settings.keys() & _INSTEAD.keys() - known.keys():
            raise SettingError(f"load() takes no {min(unread)}. {_INSTEAD[min(unread)]}")
        if "lr_schedule" in settings.keys() - known.keys():  # of the two, SB3 goes by the rate
            settings.setdefault("learning_rate", settings.pop("lr_schedule"))
        if issubclass(kind, ReplayLearner):
            settings = _with_replay_class(settings)
        if checked("print_system_info", settings.pop("print_system_info", False), checks.flag):
            _print_systems(saved)
        resets = settings.pop("force_reset", None)
        spaces = [(settings.pop(f"{role}_space", None), role) for role in _ROLES]
        layouts = [None if space is None else Layout(space, role) for space, role in spaces]
        return cls(checked("force_reset", resets, checks.optional(checks.flag)), layouts), settings


def _with_replay_class(settings: dict[str, Any]) -> dict[str, Any]:
    as_in_sb3, settings = ReplayClassSettings.taken_from(settings)
    if any(as_in_sb3.values()):
        if "replay" in settings:
            raise SettingError("Give one of replay and replay_buffer_class.")
        keywords = ReplayClassSettings(**as_in_sb3).replay_buffer_kwargs
        if keywords.keys() & {"n_sampled_goal", "goal_selection_strategy"}:
            as_in_sb3.setdefault("replay_buffer_class", "HerReplayBuffer")
        settings["replay"] = ReplayClassSettings(**as_in_sb3).as_part()
    return settings


def _print_systems(saved: Checkpoint) -> None:
    packages = (f"{name} {metadata.version(name)}" for name in ("rollwright", "jax", "gymnasium"))
    here = [platform.platform(), f"Python {platform.python_version()}", *packages]
    there = saved.manifest.get("system") or f"rollwright {saved.manifest.get('written_by', '?')}"
    lines = ("".join(filter(str.isprintable, line)) for line in f"{there!s:.2000}".splitlines())
    print(f"This system: {', '.join(here)}")
    print(f"Saved with: {', '.join(line.lstrip('- ') for line in lines)}")


def space_for(own: Layout, asked: Layout | None) -> Layout:
    """The space that is asked for, whose bounds alone may differ from the agent's `own`.

    An image may have its channels first, as SB3's agent shows it, and is then the agent's own.
    """
    if asked is None:
        return own
    pairs = list(zip(own.leaves, asked.leaves, strict=False))
    turned = [
        is_transposed(ours) and theirs.is_image and theirs.shape == (ours.shape[2], *ours.shape[:2])
        for ours, theirs in pairs
    ]
    fits = len(own.leaves) == len(asked.leaves) and all(
        (a.path, a.discrete, a.is_image) == (b.path, b.discrete, b.is_image)
        and (is_turned or a.shape == b.shape)
        and (not a.discrete or (a.options == b.options).all())
        for (a, b), is_turned in zip(pairs, turned, strict=True)
    )
    alike = (t or a == b for t, a, b in zip(turned, own.identity, asked.identity, strict=False))
    if not fits or (any(turned) and not all(alike)):
        raise SpaceError(
            f"{own.role}_space is {asked.space}, but the networks are made for {own.space}. "
            "Only the bounds may differ."
        )
    return own if any(turned) else asked


def refitted(
    saved: Checkpoint, engine: Engine, before: Mapping[str, Any], after: Mapping[str, Any]
) -> Checkpoint:
    """The checkpoint with new arrays for the parts that other settings have replaced.

    Those are the optimisers, SAC's temperature and held metrics, and the statistics of returns.
    """

    def differs(*names: str) -> bool:
        return any(_setting(before, name) != _setting(after, name) for name in names)

    parts = dict(saved.parts)

    def renew(part: str, within: str) -> bool:
        state = engine.state
        fresh = by_name(state.policy if part == "policy" else saving.beside_policy(state))
        old, new = (
            {n for n in each if re.search(within, f".{n}")} for each in (parts[part], fresh)
        )
        if old != new:
            kept: Arrays = {name: a for name, a in parts[part].items() if name not in old}
            parts[part] = kept | {name: fresh[name] for name in new}
        return old != new

    if differs("normalize"):
        if renew("policy", rf"{_STATISTICS}observations\."):
            raise SettingError(
                "The networks were trained on observations that were "
                f"{'raw' if engine.settings.normalization.norm_obs else 'normalised'}, so load() "
                "cannot change norm_obs. It can change the other keys of normalize, and "
                "freeze_normalization=True stops the statistics."
            )
        renew("policy", rf"{_STATISTICS}returns\.")
        renew("learner", r"\.rounding\.")
    if differs("ent_coef") and renew("policy", r"\.log_ent_coef"):
        renew("learner", r"\.temperature\.")
    if differs("policy_delay"):
        renew("learner", r"\.state\.metrics\.")
    if differs("optimizer_class", "optimizer_kwargs", "use_rms_prop"):
        renew("learner", r"\.state\.")
    return saved._replace(parts=parts)


def _setting(values: Mapping[str, Any], name: str) -> Any:
    """As plain data, from `policy_kwargs` if it is one of those."""
    options = to_plain(values.get("policy_kwargs"), {})
    is_option = isinstance(options, dict) and name in options
    return options[name] if is_option else to_plain(values.get(name), {})

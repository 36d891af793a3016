"""Opening what has been trained, and the environments that a config describes."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import load
from rollwright.callbacks.checkpoints import saved_checkpoints
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.games.opening import game_maker
from rollwright.envs.opening import EnvSpec, is_factory, make_vec_env
from rollwright.errors import RollwrightError, SettingError, StorageError
from rollwright.experiments import trust
from rollwright.experiments.config import WRAPPERS, Config, RunSettings, environment_of, learner_of
from rollwright.experiments.references import (
    Code,
    as_data,
    code_in,
    objects,
    problem_in,
    takes_class,
    with_code,
)
from rollwright.experiments.run_folder import CHECKPOINT_PREFIX, RunFolder, require_empty
from rollwright.kernels import library
from rollwright.settings.plain import holds_code, to_plain
from rollwright.storage import checkpoint, manifests

if TYPE_CHECKING:
    from rollwright.skills.chain import Chain

_NEEDED_TO_PLAY = ("algorithm", "learner", "env", "env_kwargs", *WRAPPERS, "policy_kwargs")
_TAKE_FAMILIES = ("rl2", "reptile")
"""Their `env` makes a task from a key or a seed, or has a `sample_task` that does."""


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """Makes an environment within its wrappers, and names whichever of them is at fault."""

    env: str | Code
    wrappers: tuple[Code, ...]
    make: Any = dataclasses.field(compare=False)
    """An id is looked up beforehand, since a subprocess never saw its registration."""

    def __call__(self, *, render_mode: str | None = None, **env_kwargs: Any) -> Any:
        if render_mode is not None and self._can_be_told_to_render:
            env_kwargs["render_mode"] = render_mode
        env = _made(self.env, self.make, **env_kwargs)
        for wrapper in self.wrappers:
            env = _made(wrapper, wrapper.make(), env)
        return env

    @property
    def _can_be_told_to_render(self) -> bool:
        if isinstance(self.make, type) and issubclass(self.make, CompiledEnv):
            return False
        taken = inspect.signature(self.make).parameters.values()
        return any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in taken)


@dataclasses.dataclass(frozen=True)
class Vector:
    """The wrappers around all of a run's environments together, and how those are run."""

    wrappers: tuple[Code, ...] = ()
    n_envs: int = 1
    backend: str = "auto"
    render_mode: str | None = None

    @classmethod
    def of(cls, config: Config) -> "Vector":
        """That of a run."""
        settings = config.settings
        drawn = settings["env_kwargs"].get("render_mode")
        return cls(config.run.vec_env_wrapper, settings["n_envs"] or 1, settings["backend"], drawn)

    @property
    def agents_backend(self) -> str:
        """An agent takes a wrapped vector as it is."""
        return "auto" if self.wrappers else self.backend


@dataclasses.dataclass(frozen=True)
class VecEnvFactory:
    """Makes a `VecEnv` within its wrappers. For a video, that holds one environment."""

    single: EnvFactory
    vector: Vector

    def __call__(self, *, render_mode: str | None = None, **env_kwargs: Any) -> Any:
        vector = self.vector
        n_envs = vector.n_envs if render_mode in (None, vector.render_mode) else 1
        env_kwargs["render_mode"] = render_mode
        env = make_vec_env(self.single, n_envs, env_kwargs=env_kwargs, backend=vector.backend)
        for wrapper in vector.wrappers:
            env = _made(wrapper, wrapper.make(), env)
        return env


def _made(source: str | Code, make: Any, /, *inner: Any, **env_kwargs: Any) -> Any:
    try:
        env = make(*inner, **env_kwargs)
    except RollwrightError:
        raise
    except Exception as error:
        raise SettingError(f"Cannot make {source}: {problem_in(error)}") from error
    if not any(hasattr(env, name) for name in ("step", "legal_actions")):
        raise SettingError(f"{source} must give an environment, but gave {env!r:.60}.")
    return env


def wrapped(
    env: str | Code,
    wrappers: tuple[Code, ...],
    algorithm: object = None,
    vector: Vector | None = None,
) -> Any:
    """What to pass to an agent of this algorithm as its `env`."""
    target = objects(env)
    if algorithm in _TAKE_FAMILIES:
        if wrappers:
            raise SettingError(
                f"env_wrapper does not reach the tasks that {algorithm} draws. Wrap each of them "
                "in the function that makes it."
            )
        return target
    if is_factory(target):
        make = target
    elif wrappers or (vector and vector.wrappers):
        make = game_maker(env) if isinstance(env, str) else lambda: copy.deepcopy(target)
    else:
        return target
    single = EnvFactory(env, wrappers, make)
    return VecEnvFactory(single, vector) if vector and vector.wrappers else single


def _wrappers_named(setting: str, given: Any) -> tuple[Code, ...]:
    return RunSettings.check_field(setting, with_code(given, is_class=True))


def named_game(env: str, env_kwargs: dict[str, Any], wrappers: Any) -> EnvSpec:
    """One that a user names on the command line, with no run behind it."""
    source = environment_of(env)
    return EnvSpec(wrapped(source, _wrappers_named("env_wrapper", wrappers)), env_kwargs)


def environment(config: Config) -> Any:
    """That of a run."""
    return wrapped(config.env, config.run.env_wrapper, config.algorithm, Vector.of(config))


def task_environment(config: Config, task: Any) -> EnvSpec:
    """That of one of its `tasks`."""
    if isinstance(task, str):
        return EnvSpec(wrapped(task, config.run.env_wrapper, None, Vector.of(config)), {})
    return EnvSpec(environment(config), objects({**config.settings["env_kwargs"], **task}))


@dataclasses.dataclass(frozen=True)
class Opened:
    """A trained model, with what its run says of the environment."""

    model: Any
    env: str | Code | None = None
    env_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: tuple[Code, ...] = ()
    vector: Vector = dataclasses.field(default_factory=Vector)

    def agent(self, path: Path, purpose: str) -> Agent:
        """The model, for a command that cannot take a chain."""
        if not isinstance(model := self.model, Agent):
            raise SettingError(
                f"{purpose} needs an agent, but {path} holds a {type(model).__name__}."
            )
        return model

    def stage(
        self, env: str | None, changes: dict[str, Any], wrappers: Any, vec_wrappers: Any = None
    ) -> EnvSpec:
        """Where to play, when asked for these. An agent finds its own environment from None."""
        model, asked = self.model, None if env is None else environment_of(env)
        chosen, vector = _wrappers_named("env_wrapper", wrappers), self.vector
        around = _wrappers_named("vec_env_wrapper", vec_wrappers)
        trust.record(as_data([asked, chosen, around]))
        if vec_wrappers is not None:
            vector = dataclasses.replace(vector, wrappers=around)
        if isinstance(model, Agent):
            own, is_own = self.env, asked is None or as_data(asked) == as_data(self.env)
            is_own = is_own or model.is_own_id(env)
            if is_own and wrappers is vec_wrappers is None and model.get_env() is not None:
                return EnvSpec(None, changes)
            env_kwargs = objects(self.env_kwargs) if own else model.get_settings().env_kwargs
        else:  # a chain names its own, but a file may not have a module imported
            if not hasattr(model, "predict"):
                raise SettingError(f"A {type(model).__name__} takes no actions, so it cannot play.")
            own, env_kwargs = getattr(model, "own_env", None) or (None, {})
            is_own = asked in (None, own)
            if asked is None and own is not None and ":" in own:
                raise SettingError(f"Name the environment to play in: --env {own}")
        if (source := asked or own) is None:
            raise SettingError("Name the environment to play in with --env, and any --env-wrapper.")
        algorithm = getattr(model, "algorithm", None)
        made = wrapped(source, self.wrappers if wrappers is None else chosen, algorithm, vector)
        return EnvSpec(made, {**env_kwargs, **changes} if is_own else changes)


def open_model(
    path: Path,
    *,
    best: bool = False,
    no_normalize: bool = False,
    code: Mapping[str, Any] | None = None,
) -> Opened:
    """What a file holds; a discovery's chain; or a run's best, final or else newest agent.

    `code` is that which the file or the folder cannot name.
    """
    if no_normalize and (path.is_dir() or checkpoint.read(path).manifest["kind"] != checkpoint.SB3):
        raise SettingError(f"--no-normalize is for SB3's zips. {path} knows how it was trained.")
    folder = RunFolder(path)
    if path.is_dir() and (folder.is_begun or not folder.chain.is_file()):
        config = Config.load(RunFolder.existing(path).config, code)
        model = agent_in(folder, config, best=best)
        env, env_kwargs = config.env, config.settings["env_kwargs"]
        if config.run.tasks:
            task = _task_at(config.run, model.num_timesteps)
            env, env_kwargs = (task, {}) if isinstance(task, str) else (env, {**env_kwargs, **task})
        return Opened(model, env, env_kwargs, config.run.env_wrapper, Vector.of(config))
    file = folder.chain if path.is_dir() else path
    given = {
        name: objects(with_code(value, is_class=takes_class(name)))
        for name, value in (code or {}).items()
        if name != "learner"
    }
    if code and "learner" in code:
        given["learner"] = objects(learner_of(code["learner"])[0])
    if taken := given.keys() & {"path", "with_replay", *["normalize"] * no_normalize}:
        raise SettingError(
            f"--code is for code that {file} cannot hold, which {min(taken)} is not."
        )
    trust.record(code)
    model = load(file, with_replay=False, **given, **{"normalize": False} if no_normalize else {})
    if best:
        raise SettingError(f"--best chooses within a run folder, but {file} is one file.")
    return Opened(model)


def agent_in(folder: RunFolder, config: Config, *, best: bool = False) -> Agent:
    """A run's best, final or else newest agent, without its replay."""
    config.require_code(_NEEDED_TO_PLAY)
    if best or folder.model.exists():
        return _load(folder.best if best else folder.model, config, with_replay=False)
    if (model := newest_checkpoint(folder, config, with_replay=False)) is None:
        raise StorageError(f"{folder.path} holds no model yet.")
    return model


def name_of(model: Agent) -> str:
    """That of its class; or of its learner's, if that is all that sets it apart."""
    return type(model.get_learner() if type(model) is Agent else model).__name__


def code_path(model: Agent) -> str:
    """Whether it trains with the native kernels or in plain JAX, and why."""
    if (platform := model.device.platform) != "cpu":
        return f"plain JAX (on {platform})"
    if model.n_devices > 1:
        return f"plain JAX (on {model.n_devices} devices)"
    return library.describe()


def newest_checkpoint(
    folder: RunFolder, config: Config, *, with_replay: bool = True
) -> Agent | None:
    """The agent in the newest checkpoint that opens, with a warning for each that does not."""
    damage: list[StorageError] = []
    for path in reversed(saved_checkpoints(folder.checkpoints, CHECKPOINT_PREFIX).values()):
        try:
            model = _load(path, config, with_replay=with_replay)
        except StorageError as error:
            damage.append(error)
            continue
        for earlier in damage:
            warnings.warn(f"{earlier} Using {path.name} instead.", stacklevel=2)
        return model
    if damage:
        raise damage[0]
    return None


def steps_in(path: Path) -> int:
    """How many the agent in a checkpoint has taken."""
    with checkpoint.opened(path) as saved, checkpoint.interpreting(path):
        return manifests.count(saved.manifest["run"]["num_timesteps"], "num_timesteps")


def explores_in_evaluation(model: Any) -> bool:
    """Whether the agent's settings ask for it to be scored with a little randomness."""
    return bool(getattr(model, "evaluation_eps", None))


def _task_at(run: RunSettings, step: int) -> Any:
    return run.tasks[min(step // (run.steps // len(run.tasks)), len(run.tasks) - 1)]


def _load(path: Path, config: Config, *, with_replay: bool = True) -> Agent:
    """In the task that it had come to. Only the config may name modules and paths."""
    run, settings = config.run, config.settings
    env, env_kwargs = environment(config), objects(settings["env_kwargs"])
    with checkpoint.opened(path) as saved, checkpoint.interpreting(path):
        recorded, arguments = (saved.manifest["env"][key] for key in ("id", "env_kwargs"))
        texts = trust.mentioned(arguments) - trust.mentioned(config.plain())
    trust.require(sorted(texts), path)
    if run.tasks and recorded is None:
        env, env_kwargs = task_environment(config, _task_at(run, steps_in(path)))
    elif recorded in run.tasks and not (run.env_wrapper or run.vec_env_wrapper):
        env = recorded
    given: dict[str, Any] = {
        name: settings[name] for name in ("n_devices", "opponent") if name in settings
    }
    if with_replay:  # to train on. To play, any device will do
        given["device"] = settings["device"]
    for name, code in config.code().items():
        if name in settings and not any(each.is_missing for each in code):
            given[name] = settings[name]
    for name in ("demonstrations", "cloning_data"):  # they are saved with the replay
        given.pop(name, None)
    given.pop("env_kwargs", None)
    if isinstance(config.algorithm, Code):
        given["learner"] = config.algorithm
    if not isinstance(env, str) or any(code_in(settings["env_kwargs"])):
        given |= {"env_kwargs": env_kwargs, "backend": Vector.of(config).agents_backend}
    return load(path, env, with_replay=with_replay, **objects(given))


def chain_at(path: Path, env: str, **settings: Any) -> "Chain":
    """A new chain for an empty folder; or the one in it, if that was begun in the same way."""
    from rollwright.skills.chain import Chain  # noqa: PLC0415 - no other run needs the skills

    new = Chain(env, **settings)
    if not path.exists():
        require_empty(path.parent)
        return new
    own = {name: settings[name] for name in ("options", "task") if holds_code(settings.get(name))}
    saved = load(path, **own)
    if not isinstance(saved, Chain):
        raise StorageError(f"{path} is not a chain.")
    asked, held = ({"env": c.env_id, **to_plain(c.settings, {})} for c in (new, saved))
    held |= {name: checkpoint.read(path).manifest["settings"][name] for name in own}
    free = ("verbose", "task", "max_frames") if saved.task_agent is None else ("verbose",)
    if name := next((n for n in asked if n not in free and asked[n] != held[n]), None):
        raise StorageError(
            f"{path.parent} holds a chain whose {name} is {held[name]}, not {asked[name]}. Ask "
            "for the same to go on with it, or choose another --out."
        )
    return Chain.load(path, env, **settings)

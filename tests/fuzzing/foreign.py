"""Targets that damage other libraries' files: SB3's zips and statistics, and datasets."""

import functools
import importlib
import io
import json
import pickle
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger

import rollwright as rw
from rollwright.maths.layout import Spaces
from rollwright.replay import datasets
from tests.fixtures import facts
from tests.fuzzing import mutations

_ENVS = {
    "PPO": "Pendulum-v1",
    "A2C": "CartPole-v1",
    "DQN": "CartPole-v1",
    "SAC": "Pendulum-v1",
    "TD3": "Pendulum-v1",
}


class _Imports:
    def __reduce__(self):
        return importlib.import_module, (mutations.TRIPWIRE,)


@functools.cache
def _sb3_file(algorithm):
    small = (
        {"n_steps": 4} if algorithm in ("PPO", "A2C") else {"buffer_size": 9, "learning_starts": 0}
    )
    small |= {"batch_size": 4} if algorithm != "A2C" else {}
    model = getattr(sb3, algorithm)(
        "MlpPolicy", _ENVS[algorithm], policy_kwargs={"net_arch": [3]}, seed=0, **small
    )
    model.set_logger(Logger(None, []))
    model.learn(4).save(file := io.BytesIO())
    return file.getvalue()


def _of_torch_file(content, random):
    held = torch.load(io.BytesIO(content), weights_only=True)
    match random.randrange(6):
        case 0:
            return mutations.of_zip(mutations.members_of(io.BytesIO(content)), random)
        case 1:
            held = {**held, "extra": _Imports()}
        case _ if held and "state" not in held and random.random() < 0.8:
            arrays = mutations.of_arrays({k: v.detach().numpy() for k, v in held.items()}, random)
            held = {name: torch.tensor(array) for name, array in arrays.items()}
        case _:
            held = mutations.of_data({"": held}, random).get("")
    torch.save(held, file := io.BytesIO(), pickle_module=pickle)
    return file.getvalue()


def sb3_zips(random):
    """Whatever opens has finite parameters, which damaged bytes cannot change, and can be saved."""
    algorithm = random.choice(list(_ENVS))
    members = mutations.members_of(io.BytesIO(good := _sb3_file(algorithm)))
    match kind := random.randrange(6):
        case 0:
            bad = mutations.of_bytes(good, random)
        case 1:
            bad = mutations.of_zip(members, random)
        case 2 | 3:
            name = random.choice([name for name in members if name.endswith(".pth")])
            bad = mutations.zipped(
                (members | {name: _of_torch_file(members[name], random)}).items()
            )
        case _:
            bad = mutations.zipped(
                (members | {"data": mutations.of_json(members["data"], random)}).items()
            )
    env = random.choice((None, _ENVS[algorithm]))
    rw.load(io.BytesIO(bad), env, normalize=False).save("ours.zip")
    found = rw.load("ours.zip").get_parameters()
    assert all(np.isfinite(array).all() for array in found.values())
    if kind == 0:
        np.testing.assert_equal(found, rw.load(io.BytesIO(good), normalize=False).get_parameters())


def sb3_statistics(random):
    """Whatever is taken is what the normaliser holds."""
    given = {
        "obs_rms": {"mean": [0.1, 0.2, 0.3], "var": [1.0, 2.0, 3.0], "count": 9.0},
        "ret_rms": {"mean": 0.5, "var": 2.0, "count": 9.0},
        "clip_obs": 5.0,
        "epsilon": 1e-8,
    }
    given = mutations.of_data(given, random)
    found = rw.load(io.BytesIO(_sb3_file("PPO")), normalize=given).get_parameters()
    assert all(np.isfinite(array).all() for array in found.values())
    if "obs_rms" in given:
        wanted = np.float32(given["obs_rms"]["mean"])
        np.testing.assert_array_equal(found["normalizer.observations.0.mean"], wanted)


_SEEN = gymnasium.spaces.Dict(
    {"a": gymnasium.spaces.Box(-3, 3, (2,)), "b": gymnasium.spaces.Discrete(4)}
)
_SPACES = Spaces.of(_SEEN, gymnasium.spaces.Box(-1, 1, (2,)))


def _rewards(source):
    (run,) = datasets.stretches_of(source, _SPACES)
    assert all(
        len(column) == len(run.follows) for column in (*run.rows.observation, *run.rows.action)
    )
    assert all(np.isfinite(column).all() for column in (*run.rows.observation, *run.rows.action))
    return run.rows.reward


def _npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz_datasets(random):
    """Whatever is read has the file's rewards."""
    actions = facts.observations(_SPACES.action.space)
    steps = np.arange(len(actions))
    arrays = {"actions": actions, "rewards": steps / 2, "extras/cost": steps}
    arrays |= {"terminals": steps == 4, "timeouts": steps == 9, "episode_starts": steps % 5 == 0}
    for field in ("observations", "next_observations"):
        arrays |= {f"{field}/{name}": part for name, part in facts.observations(_SEEN).items()}
    name, kind = random.choice(list(arrays)), random.randrange(8)
    if kind == 0:
        arrays[name] = random.choice(
            (
                np.array([_Imports()]),
                arrays[name].astype(random.choice(("U3", "c8", "M8[s]", "V8", "f4,f4"))),
            )
        )
    elif kind < 5:
        arrays = mutations.of_arrays(arrays, random)
    members = {f"{name}.npy": _npy(array) for name, array in arrays.items()}
    if kind == 5:
        header = mutations.of_data(
            np.lib.format.header_data_from_array_1_0(arrays[name])
            | {"shape": list(arrays[name].shape)},
            random,
        )
        if isinstance(header.get("shape"), list):
            header["shape"] = tuple(header["shape"])
        text = ascii(header).encode()[:60_000]
        members[f"{name}.npy"] = (
            b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + arrays[name].tobytes()
        )
    data = mutations.of_zip(members, random) if kind == 6 else mutations.zipped(members.items())
    Path("data.npz").write_bytes(mutations.of_bytes(data, random) if kind == 7 else data)
    found = _rewards("data.npz")
    np.testing.assert_array_equal(found, np.load("data.npz")["rewards"].ravel().astype(np.float32))


def minari_datasets(random):
    """The metadata and the arrays change. HDF5's own bytes are for h5py to check."""
    serialized = minari.serialization.serialize_space
    spec = gymnasium.envs.registration.EnvSpec("Env-v0", f"{mutations.TRIPWIRE}:make")
    metadata = {
        "observation_space": serialized(_SEEN),
        "action_space": serialized(_SPACES.action.space),
        "env_spec": spec.to_json(),
        "data_format": "hdf5",
        "dataset_id": "data-v0",
        "minari_version": minari.__version__,
        "total_episodes": 1,
        "total_steps": 11,
    }
    steps = np.arange(11)
    arrays = {f"observations/{name}": part for name, part in facts.observations(_SEEN).items()}
    arrays |= {"actions": facts.observations(_SPACES.action.space)[1:], "rewards": steps / 2}
    arrays |= {"terminations": steps == 10, "truncations": steps < 0, "infos/cost": np.arange(12)}
    if (kind := random.randrange(5)) < 2:
        metadata = mutations.of_data(metadata, random)
    elif kind < 4:
        arrays = mutations.of_arrays(arrays, random)
    Path("data").mkdir()
    Path("data/metadata.json").write_text(json.dumps(metadata))
    with h5py.File("data/main_data.hdf5", "w") as file:
        episode = file.create_group("episode_0")
        episode.attrs.update(id=0, total_steps=11)
        vast = random.choice(list(arrays)) if kind == 4 else None
        for name, array in arrays.items():
            if name == vast:
                episode.create_dataset(name, (10**9,), "f4", chunks=True)
            elif name.rpartition("/")[0] not in arrays:
                episode[name] = array
    np.testing.assert_array_equal(_rewards("data"), arrays["rewards"].ravel().astype(np.float32))

import io
import json
import os
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.callbacks import StopAtStep
from rollwright.storage import spaces as stored_spaces
from tests.fuzzing.mutations import members_of, zipped
from tests.instruments import Recorder, same_bits, small_ppo
from tests.probes import Counter, Strict


@pytest.fixture
def model():
    model = small_ppo()
    model.save("good.zip")
    return model


def rewritten(change):
    with zipfile.ZipFile("good.zip") as good, zipfile.ZipFile("bad.zip", "w") as bad:
        members = {name: good.read(name) for name in good.namelist()}
        manifest = json.loads(members["manifest.json"])
        change(manifest, members)
        for name, content in {**members, "manifest.json": json.dumps(manifest)}.items():
            bad.writestr(name, content)
    return "bad.zip"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(version=99), "format version 99, newer than"),
        (lambda manifest, _: manifest.update(algorithm="muzero"), "holds a muzero agent. Upgrade"),
        (lambda manifest, _: manifest.pop("run"), "damaged.*lacks 'run'"),
        (lambda manifest, _: manifest["run"].update(num_timesteps="many"), "damaged"),
        (lambda manifest, _: manifest.update(spaces=[1, 2]), "damaged"),
        (lambda manifest, _: manifest["learner"].update(gamma=7), "gamma must be"),
        (lambda manifest, _: manifest["learner"].update(gamma={"$code": "f"}), "be a function"),
        (lambda manifest, _: manifest["env"].update(n_envs=10**6), "n_envs is 1000000"),
        (lambda manifest, _: manifest["spaces"][1].update(n=10**9), "far more weights"),
        (lambda manifest, _: manifest["spaces"][1].update(type="MultiBinary", n=10**9), "count of"),
        (
            lambda manifest, _: manifest["learner"]["policy_kwargs"].update(net_arch=[900] * 2),
            "far more weights",
        ),
        (lambda _, members: members.pop("policy.safetensors"), "damaged"),
        (lambda _, members: members.update({"policy.safetensors": b"\xff" * 99}), "damaged"),
    ],
)
def test_a_wrong_checkpoint_is_refused(model, change, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.load(rewritten(change))


def test_zips_that_could_mislead_are_refused_and_a_file_managers_is_not(model):
    members = list(members_of("good.zip").items())
    for content, message in [
        (zipped([*members, members[0]]), "holds policy.safetensors twice"),
        (zipped(members, zipfile.ZIP_LZMA), "other than deflate"),
        (zipped([*members, ("shards/0.safetensors", b"")]), "does not list shards/0"),
    ]:
        with pytest.raises(rw.RollwrightError, match=message):
            rw.load(io.BytesIO(content))
    again = zipped([*members, ("__MACOSX/._policy.safetensors", b"")], zipfile.ZIP_DEFLATED)
    assert same_bits(rw.load(io.BytesIO(again)), model)


def test_other_files_are_named():
    with pytest.raises(rw.RollwrightError, match="no checkpoint at nothing"):
        rw.load("nothing")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("data", "{}")
    with pytest.raises(rw.RollwrightError, match="not a rollwright checkpoint"):
        rw.load("other.zip")


def test_a_run_without_end_is_saved_and_resumed():
    model = rw.Agent(Recorder(n_steps=1), Counter())
    model.learn(int(1e20), StopAtStep(2), log_every=10**30).logger.record("vast", -(10**30))
    model.save("endless")
    loaded = rw.load("endless", Counter(), learner=Recorder)
    assert loaded.logger.name_to_value["vast"] == -(10**30)
    assert loaded.resume(StopAtStep(5)).num_timesteps == 5
    with pytest.raises(rw.RollwrightError, match="total_timesteps must be at most"):
        model.learn(10**400)


class Narrow(eqx.Module):
    weight: jax.Array
    scale: jax.Array
    features_dim = 2

    def __init__(self, observation_space, key):
        self.weight = jnp.arange(8, dtype=jnp.bfloat16).reshape(4, 2) / 7
        self.scale = jnp.ones(2, jnp.float16)

    def __call__(self, observation):
        return (observation @ self.weight) * self.scale


def test_an_encoder_with_bfloat16_weights_comes_back_whole():
    code = {"policy_kwargs": {"features_extractor_class": Narrow}}
    model = small_ppo(learning_rate=0.1, **code).learn(192, StopAtStep(80))
    model.save("narrow")
    loaded = rw.load("narrow", **code)
    assert "bfloat16" in {array.dtype.name for array in loaded.get_parameters().values()}
    assert same_bits(loaded.resume(), model.resume())


class Holder(Recorder):
    held: object = None

    def init(self, observation_space, action_space, key):
        return self.held(), None


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "complex64", "uint16", "bool"])
def test_arrays_of_every_type_come_back(dtype):
    rw.Agent(Holder(held=lambda: np.ones(2, dtype)), Counter()).save("model")
    found = rw.load("model", learner=Holder(held=lambda: np.zeros(2, dtype))).networks
    assert (found.dtype, found.tolist()) == (dtype, [1, 1])


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (lambda: np.ones(2, "int4"), "holds int4, which cannot be saved"),
        (lambda: {"a.b": np.ones(1), "a": {"b": np.ones(2)}}, "both be called"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(held, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.Agent(Holder(held=held), Counter()).save("model")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiBinary([9, 11]),
        spaces.Box(0, 1, ()),
        spaces.Box(0, 1, (2,), bool),
        spaces.Dict({3: spaces.Discrete(2), 1: spaces.MultiBinary(70)}),
        spaces.Dict({("a", 1): spaces.MultiDiscrete([[2, 3]], np.uint8)}),
    ],
    ids=str,
)
def test_every_space_comes_back(space, monkeypatch):
    monkeypatch.setattr(stored_spaces, "_MOST_BITS", 64)
    rw.Agent(Recorder(), Strict(space, spaces.Discrete(2))).save("model")
    assert rw.load("model", learner=Recorder).observation_space == space


def test_a_hyperparameter_that_no_file_can_hold_is_asked_for():
    class Sized(Recorder):
        sizes: tuple = ()

    rw.Agent(Sized(sizes=np.arange(2)), Counter()).save("model")
    with pytest.raises(rw.RollwrightError, match=r"load\(\) again: sizes \(ndarray "):
        rw.load("model", learner=Sized)
    assert rw.load("model", learner=Sized, sizes=(0, 1)).sizes == (0, 1)


def test_keys_that_the_format_uses_are_no_damage():
    rw.Agent(
        Holder(held=lambda: np.ones(1)), lambda odd: Counter(), env_kwargs={"odd": {"$table": 1}}
    ).save("model")
    Path("model").write_text("another file, whose name save did not use")
    assert rw.load("model", learner=Holder(held=lambda: np.zeros(1))).networks == 1


def test_a_failed_save_leaves_the_last_checkpoint(model, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = Path("good.zip").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(rw.RollwrightError, match=r"Cannot write good\.zip: No space left"):
        small_ppo(seed=1).save("good.zip")
    assert [path.read_bytes() for path in Path().iterdir()] == [before]

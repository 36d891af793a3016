import io
import json
import os
import zipfile
from pathlib import Path

import pytest

import rollwright as rw
from tests.fuzzing.mutations import members_of, zipped
from tests.instruments import same_bits, small_ppo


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


def test_a_failed_save_leaves_the_last_checkpoint(model, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = Path("good.zip").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(rw.RollwrightError, match=r"Cannot write good\.zip: No space left"):
        small_ppo(seed=1).save("good.zip")
    assert [path.read_bytes() for path in Path().iterdir()] == [before]

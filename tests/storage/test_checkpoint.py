import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import rollwright as rw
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
        (lambda manifest, _: manifest.update(version=2), "format version 2, newer than"),
        (lambda manifest, _: manifest.update(algorithm="muzero"), "holds a muzero agent. Upgrade"),
        (lambda manifest, _: manifest.pop("run"), "damaged.*lacks 'run'"),
        (lambda manifest, _: manifest["run"].update(num_timesteps="many"), "damaged"),
        (lambda manifest, _: manifest.update(spaces=[1, 2]), "damaged"),
        (lambda manifest, _: manifest["learner"].update(gamma=7), "gamma must be"),
        (lambda _, members: members.pop("policy.safetensors"), "damaged"),
        (lambda _, members: members.update({"policy.safetensors": b"\xff" * 99}), "damaged"),
    ],
)
def test_a_wrong_checkpoint_is_refused(model, change, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.load(rewritten(change))


def test_a_damaged_file_gives_an_error_or_the_right_agent(model):
    good, generator, refused = Path("good.zip").read_bytes(), np.random.default_rng(0), 0
    places = [
        *generator.integers(len(good), size=30),
        *generator.integers(len(good) - 500, len(good), 30),
    ]
    for place in places:
        for bad in (good[:place], good[:place] + bytes([good[place] ^ 0xFF]) + good[place + 1 :]):
            Path("bad.zip").write_bytes(bad)
            try:
                assert same_bits(rw.load("bad.zip"), model)
            except rw.RollwrightError:
                refused += 1
    assert refused >= 90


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

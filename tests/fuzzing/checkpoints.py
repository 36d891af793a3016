"""Targets that damage the fixtures."""

import contextlib
import functools
import io
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

import rollwright as rw
from rollwright.callbacks import StopAtStep
from rollwright.cli.main import main
from tests.fixtures import facts
from tests.fuzzing import mutations

_SETTINGS = ("learner", "agent", "settings", "env")
"""These may rightly ask for a billion epochs, so runs that go on keep theirs."""

NAMES = sorted({path.stem for path in facts.FOLDER.glob("*/*.zip")} - {"tracker"})
"""The fixtures to draw from. Each kind compiles programs of its own."""


def _drawn(random, but=()):
    """A fixture's path, in any format that has it."""
    name = random.choice([name for name in NAMES if name not in but])
    return random.choice(sorted(facts.FOLDER.glob(f"*/{name}.zip")))


@functools.cache
def _members(path):
    return mutations.members_of(path)


def _restructured(path, random, spared=()):
    """A sound zip, in bad.zip, with another manifest or other arrays."""
    members = _members(path)
    if random.random() < 0.65:
        name, change = "manifest.json", functools.partial(mutations.of_json, spared=spared)
    else:
        name, change = random.choice(list(members)[:-1]), mutations.of_safetensors
    Path("bad.zip").write_bytes(
        mutations.zipped((members | {name: change(members[name], random)}).items())
    )


def _exact(held):
    if isinstance(held, rw.Agent):
        return facts.of_agent(held)
    held.save(file := io.BytesIO())
    return mutations.members_of(file)


@functools.cache
def _original(path):
    return _exact(facts.opened(path))


def checkpoint_bytes(random):
    """Damage that the zip's checksums should show. Whatever opens is the original."""
    path = _drawn(random)
    Path("bad.zip").write_bytes(mutations.of_bytes(path.read_bytes(), random))
    assert _exact(facts.opened("bad.zip", path.stem)) == _original(path)


def checkpoint_structure(random):
    """Whatever opens has the file's parameters, makes its environments, and can be saved again."""
    path = _drawn(random)
    if random.random() < 0.15:
        Path("bad.zip").write_bytes(mutations.of_zip(_members(path), random))
    else:
        _restructured(path, random)
    held = facts.opened("bad.zip", path.stem)
    if isinstance(held, rw.Agent):
        stored = safetensors.numpy.load(mutations.members_of("bad.zip")["policy.safetensors"])
        for key, array in held.get_parameters().items():
            assert np.isfinite(array).all()
            np.testing.assert_array_equal(array, stored.pop(key).astype(array.dtype))
        assert not stored
        held.get_env()
    held.save("again.zip")


def checkpoint_use(random):
    """Whatever opens can act, or give its rows."""
    path = _drawn(random)
    _restructured(path, random)
    held = facts.opened("bad.zip", path.stem)
    recorded = json.loads(path.with_suffix(".json").read_text())
    assert facts.of(held).keys() >= recorded.keys() - {"replay"}
    if isinstance(held, rw.replay.Buffer):
        assert held.sample(4).reward.shape == (4,)
    elif isinstance(held, rw.skills.Chain):
        held.predict(facts.observations(rw.envs.ObjectPushing().observation_space))
        assert str(held)


def trackers(random):
    """Whatever opens can track, alone or in a chain."""
    name = random.choice(["tracker", "chain-pixels"])
    _restructured(facts.FOLDER / f"format-2/{name}.zip", random)
    held = rw.load("bad.zip")
    held.save("again.zip")
    if (tracker := getattr(held, "tracker", held)) is not None:
        assert facts.of_tracker(tracker)["tracks"]


def extractor_graphs(random):
    """Whatever opens can act, and be saved again."""
    members = _members(facts.FOLDER / "format-2/td3-pytorch.zip")
    manifest = json.loads(members["manifest.json"])
    manifest["extractor"] = mutations.of_data(manifest["extractor"], random)
    changed = members | {"manifest.json": json.dumps(manifest)}
    Path("bad.zip").write_bytes(mutations.zipped(changed.items()))
    model = rw.load("bad.zip", with_replay=False)
    assert model.predict(np.ones(3), deterministic=True)[0].shape == (1,)
    model.save("again.zip")


def checkpoint_resume(random):
    """Whatever opens can train on."""
    path = _drawn(random, but=("replay", "chain", "chain-pixels", "cmaes", "dqn-pixels"))
    _restructured(path, random, _SETTINGS)
    model = facts.opened("bad.zip", path.stem)
    start = model.num_timesteps
    assert start <= model.resume(StopAtStep(start + 16)).num_timesteps <= start + 32


def run_resume(random):
    """The same for a run folder, whose checkpoints have the state of callbacks and sinks."""
    folder = random.choice(sorted(facts.FOLDER.glob("format-*")))
    shutil.copytree(folder / "run", "run")
    Path("run/model.zip").unlink()
    first, *later = sorted(Path("run/checkpoints").iterdir(), key=lambda p: (len(p.name), p.name))
    for path in later:
        path.unlink()
    members = _members(folder / first)
    manifest = json.loads(members["manifest.json"])
    manifest |= mutations.of_data({name: manifest[name] for name in ("companions", "log")}, random)
    first.write_bytes(mutations.zipped((members | {"manifest.json": json.dumps(manifest)}).items()))
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        try:
            main(["resume", "run"])
        except SystemExit as ending:
            if ending.code != 2:
                raise
            raise rw.RollwrightError(said.getvalue()) from None
    assert rw.load("run/model.zip").num_timesteps == 128

"""The compilation cache only ever saves time."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rollwright as rw
from rollwright.compilation.cache import Cache
from tests.instruments import same_bits


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[:6] + bytes([b[6] ^ 1]) + b[7:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    cache = Cache(tmp_path)
    cache.put("key", b"a program")
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"a program")
    assert cache.get("key") == b"a program"


@pytest.mark.parametrize("cause", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, monkeypatch, cause):
    def refuse(path, *_):
        if cause == errno.ENOSPC:
            Path(path).open("ab").close()
        raise OSError(cause, os.strerror(cause))

    cache = Cache(tmp_path)
    cache.put("old", b"kept")
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    cache.put("new", b"lost")
    assert (cache.get("old"), cache.get("new")) == (b"kept", None)
    assert len(list(tmp_path.iterdir())) == 1


def test_only_our_least_recently_used_entries_are_trimmed(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(1000))
    for age, key in enumerate("abc"):
        Cache(tmp_path).put(key, bytes(100))
        os.utime(tmp_path / f"{key}.program", (age, age))
    cache = Cache(tmp_path, most_bytes=250)
    cache.get("a")
    cache.put("d", b"")
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


def test_the_command_gives_the_same_bits_from_a_cold_a_warm_and_a_damaged_cache(tmp_path):
    cache = tmp_path / "cache"
    command = "-m rollwright train a2c CartPole-v1 --preset none --steps 40 --eval-every 0 --out"

    def train(out):
        environment = {**os.environ, "ROLLWRIGHT_CACHE": str(cache), "JAX_LOG_COMPILES": "1"}
        arguments = [sys.executable, *command.split(), out]
        done = subprocess.run(
            arguments, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr
        return rw.load(f"{out}/model.zip"), "cache hit for 'jit_advance'" in done.stderr

    (cold, cold_hit), (warm, warm_hit) = train("cold"), train("warm")
    (compiled,) = cache.glob("jit_advance-*")
    compiled.write_bytes(compiled.read_bytes()[:100])
    mended, damaged_hit = train("mended")
    assert (cold_hit, warm_hit, damaged_hit) == (False, True, False)
    assert compiled.stat().st_size > 100
    assert same_bits(cold, warm)
    assert same_bits(cold, mended)

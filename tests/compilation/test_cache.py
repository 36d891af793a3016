"""The compilation cache only ever saves time, and a user's own settings of JAX win."""

import json
import os
import subprocess
import sys
import zlib

import pytest

import rollwright as rw
from rollwright.compilation.cache import tidy
from tests.instruments import same_bits

PROGRAM = bytes(range(256)) * 4
DAMAGES = {
    "empty": lambda b: b"",
    "cut short": lambda b: b[:-1],
    "one bit": lambda b: b[:60] + bytes([b[60] ^ 1]) + b[61:],
}


def entry(folder, name, stored):
    file = folder / f"{name}-{'0' * 64}-cache"
    file.write_bytes(stored)
    return file


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_dropped_also_after_it_was_found_whole(tmp_path, damage):
    kept, spoilt = (entry(tmp_path, name, zlib.compress(PROGRAM)) for name in "ab")
    tidy(tmp_path)
    spoilt.write_bytes(DAMAGES[damage](spoilt.read_bytes()))
    tidy(tmp_path)
    assert (kept.exists(), spoilt.exists()) == (True, False)


@pytest.mark.parametrize("damage", DAMAGES)
def test_with_zstandard_an_entry_gets_the_checksum_that_jax_leaves_out(tmp_path, damage):
    zstandard = pytest.importorskip("zstandard")
    file = entry(tmp_path, "a", zstandard.compress(PROGRAM))
    tidy(tmp_path)
    assert zstandard.decompress(file.read_bytes()) == PROGRAM
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    tidy(tmp_path)
    assert not file.exists()


def test_only_the_entries_that_were_used_longest_ago_are_trimmed(tmp_path):
    (tmp_path / "notes-cache").write_bytes(bytes(1000))
    stored = zlib.compress(PROGRAM)
    for name, times in {"a": (9, 1), "b": (2, 2), "c": (3, 3)}.items():  # read, and written
        os.utime(entry(tmp_path, name, stored), times)
    tidy(tmp_path, most_bytes=2 * len(stored))
    assert sorted(file.name[0] for file in tmp_path.glob("*-cache")) == ["a", "c", "n"]


def python(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "ROLLWRIGHT_CACHE"}
    done = subprocess.run(
        [sys.executable, *arguments],
        env={**inherited, "ROLLWRIGHT_CACHE": "ours", **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_command_gives_identical_results_from_a_cold_a_warm_and_a_damaged_cache(tmp_path):
    command = "-m rollwright train a2c CartPole-v1 --preset none --steps 40 --eval-every 0 --out"

    def train(out):
        printed = python(*command.split(), out, JAX_LOG_COMPILES="1").stderr
        assert "persistent compilation cache entry" not in printed
        return rw.load(f"{out}/model.zip"), "cache hit for 'jit_advance'" in printed

    (cold, cold_hit), (warm, warm_hit) = train("cold"), train("warm")
    (compiled,) = tmp_path.glob("ours/jit_advance-*")
    compiled.write_bytes(compiled.read_bytes()[:100])
    mended, damaged_hit = train("mended")
    assert (cold_hit, warm_hit, damaged_hit) == (False, True, False)
    assert compiled.stat().st_size > 100
    assert same_bits(cold, warm)
    assert same_bits(cold, mended)


SCRIPT = """
{before}
import rollwright as rw
env = rw.envs.CartPole()
rw.collect("random", env, steps=1)
import jax, json
{after}
jax.jit(lambda x: x + 1)(1)
print(json.dumps({{name: repr(value) for name, value in jax.config.values.items()}}))
"""
FOLDER, LEAST = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
DISPATCH = "jax_cpu_enable_async_dispatch"


def settings_after(before="", after="", **variables):
    script = SCRIPT.format(before=before, after=after)
    done = python("-W", "error::UserWarning", "-c", script, **variables)
    assert not done.stderr
    return json.loads(done.stdout)


def updates(**settings):
    calls = (f"jax.config.update({name!r}, {value!r})" for name, value in settings.items())
    return "; ".join(["import jax", *calls])


def programs_in(folder):
    return [file.name.partition("-")[0] for file in folder.glob("*-cache")]


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on the size of files")
def test_a_full_cache_gives_no_warning_and_keeps_no_stump(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    stumps = "import os; assert any(name.endswith('-cache') for name in os.listdir('ours'))"
    settings_after(limit, stumps, PYTHONDONTWRITEBYTECODE="1", **{LEAST.upper(): "0"})
    assert not programs_in(tmp_path / "ours")


def test_a_folder_that_cannot_be_written_gives_no_warning(tmp_path):
    (tmp_path / "ours").write_text("a file in the way, which stops the superuser too")
    settings = settings_after("import jax")
    assert (settings[LEAST], settings[DISPATCH]) == ("0.02", "False")


def test_what_the_user_has_updated_stays(tmp_path):
    settings = settings_after(updates(**{LEAST: 0.0}), updates(**{DISPATCH: True}))
    assert (settings[LEAST], settings[DISPATCH]) == ("0.0", "True")
    assert "jit__lambda" in programs_in(tmp_path / "ours")


def test_what_the_user_has_put_in_the_environment_stays(tmp_path):
    settings = settings_after(**{FOLDER.upper(): "theirs", DISPATCH.upper(): "1"})
    assert (settings[FOLDER], settings[LEAST], settings[DISPATCH]) == ("'theirs'", "1.0", "True")
    assert not (tmp_path / "ours").exists()


def test_a_folder_that_the_user_chooses_later_takes_over(tmp_path):
    settings_after(after=updates(**{FOLDER: "theirs", LEAST: 0.0}))
    assert "jit__lambda" in programs_in(tmp_path / "theirs")
    assert "jit__lambda" not in programs_in(tmp_path / "ours")


def test_off_leaves_jax_without_a_cache(tmp_path):
    settings = settings_after(ROLLWRIGHT_CACHE="off")
    assert (settings[FOLDER], settings[LEAST]) == ("None", "1.0")
    assert not any(tmp_path.iterdir())

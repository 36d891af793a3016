"""Install the committed rollwright as users do, without the pins, and use it.

`make installs` runs this in the development environment, which has uv, SB3 and Minari.
"""

import argparse
import ast
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import warnings
import zipfile
from importlib import metadata
from pathlib import Path

import gymnasium
import minari
import numpy as np
import stable_baselines3
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
UNTRIED = ("all", "benchmarks", "dev", "docs", "suites", "cuda")  # bundles, and what needs a GPU
EXTRAS = [extra for extra in PROJECT["optional-dependencies"] if extra not in UNTRIED]
UV = (sys.executable, "-m", "uv", "--quiet")
NO_COMPILER = {"CXX": "no-such-compiler", "ROLLWRIGHT_STRICT_BUILD": "0"}


class CheckError(Exception):
    pass


def expect(condition, complaint):
    if not condition:
        raise CheckError(complaint)


def run(*command, folder=None, **variables):
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    expect(done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def wheel():
    return next(Path("dist").glob("*.whl")).resolve()


def archives_hold_the_sources():
    tracked = set(run("git", "ls-files", folder="clone").splitlines())
    with tarfile.open(next(Path("dist").glob("*.tar.gz"))) as sdist:
        held = {name.partition("/")[2] for name in sdist.getnames()} - {"PKG-INFO"}
    expect(held == tracked, f"the sdist and the repository differ in {held ^ tracked}")
    with zipfile.ZipFile(wheel()) as archive:
        names = archive.namelist()
    held = {f"src/{name}" for name in names if ".dist-info/" not in name}
    built = {name for name in held if name.startswith("src/rollwright/kernels/lib/")}
    expect(any(name.endswith("/baseline.so") for name in built), "the wheel has no kernels")
    expect(re.search("-py3-none-(?!any)", wheel().name), f"{wheel().name} has the wrong tag")
    sources = {name for name in tracked if name.startswith("src/")} | built
    expect(held == sources, f"the wheel and src/ differ in {held ^ sources}")
    expect(any(name.endswith("/LICENSE") for name in names), "the wheel has no licence")


def imported_modules():
    for path in Path("clone/src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(name) | ast.Call(
                    ast.Name("import_extra"), [ast.Constant(name), *_]
                ):
                    yield name


def declared(requirement, depth=1):
    """A requirement's distribution, and those that its own extras add."""
    yield canonicalize_name(requirement.name)
    for extra in requirement.extras if depth else ():
        for each in map(Requirement, metadata.requires(requirement.name)):
            if each.marker and each.marker.evaluate({"extra": extra}):
                yield from declared(each, 0)


def imports_match_the_dependencies():
    homes = metadata.packages_distributions()
    modules = {name.partition(".")[0] for name in imported_modules()}
    imported = {
        module: set(map(canonicalize_name, homes.get(module, [module])))
        for module in modules - sys.stdlib_module_names - {"rollwright"}
    }
    required = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]}
    unused = required.difference(*imported.values())
    expect(not unused, f"declared but never imported: {unused}")
    lines = [line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra]]
    known = required.union(*(declared(Requirement(line)) for line in lines))
    unknown = [module for module, names in imported.items() if not names & known]
    expect(not unknown, f"imported but never declared: {unknown}")


def write_other_libraries_files():
    """What the `sb3` and `minari` extras are to open."""
    theirs = stable_baselines3.PPO("MlpPolicy", "Pendulum-v1", seed=0, device="cpu")
    theirs.save("sb3.zip")
    observations = np.eye(3, dtype=np.float32)
    actions, _ = theirs.predict(observations, deterministic=True)
    np.savez("sb3.npz", observations=observations, actions=actions)
    with minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=20)) as env:
        env.reset(seed=0)
        for _ in range(20):
            env.step(env.action_space.sample())
        with warnings.catch_warnings(action="ignore"):  # it asks for an author and the like
            env.create_dataset("pendulum/tiny-v0")


class Bare:
    """A new virtual environment that holds `requirements` and nothing else."""

    def __init__(self, python, *requirements, **variables):
        self.bin = Path("venv/bin").absolute()  # always the same, so that bytecode is reused
        run(*UV, "venv", "--clear", "--python", python, "venv")
        run(*UV, "pip", "install", "--python", "venv", *requirements, **variables)
        listing = json.loads(run(*UV, "pip", "list", "--python", "venv", "--format", "json"))
        self.versions = {package["name"]: package["version"] for package in listing}

    def expect_solving(self, path):
        """Run the main job, whose first line must name this path."""
        shutil.rmtree("runs", ignore_errors=True)
        first, *_ = run(self.bin / "rollwright", "train", "ppo", "CartPole-v1").splitlines()
        expect(path in first, f"the run does not say that it uses {path}: {first}")
        result = run(self.bin / "rollwright", "evaluate", "runs/ppo-CartPole-v1-1", "--json")
        mean = json.loads(result)["mean"]
        expect(mean >= 475, f"CartPole is not solved: {mean}")
        return f"JAX {self.versions['jax']}, return {mean:g}"

    def refusals(self, *extras):
        return json.loads(run(self.bin / "python", "clone/.ci/uses.py", *extras))

    def expect_working(self, extra):
        refusal = self.refusals(extra)[extra]
        if extra == "dm-control" and "dm-control" not in self.versions:
            expect("needs Python 3.11 or 3.12" in str(refusal), refusal)
        else:
            expect(refusal is None, refusal)


def the_main_job_runs(python, *requirements):
    bare = Bare(python, *requirements)
    expect("torch" not in bare.versions, "PyTorch was installed")
    run(bare.bin / "python", "clone/.ci/smoke.py")
    return bare.expect_solving("native kernels (")


def a_missing_compiler_gives_the_plain_path(python):
    shutil.copytree("clone", "uncompiled")  # uv keeps what it has built from a folder
    return Bare(python, "./uncompiled", **NO_COMPILER).expect_solving("plain JAX")


def an_editable_install_is_never_stale(python):
    shutil.copytree("clone", "edited")
    kernels = Path("edited/src/rollwright/kernels")
    bare = Bare(python, "--editable", "edited")
    run(bare.bin / "python", "clone/.ci/smoke.py")
    with (kernels / "csrc/vectors.h").open("a") as header:
        header.write("#error changed\n")
    ask = "from rollwright.kernels import library; print(library.describe())"
    path = run(bare.bin / "python", "-c", ask)
    expect(path.startswith("plain JAX"), f"after the C++ changed: {path}")
    Bare(python, "--reinstall", "--editable", "edited", ROLLWRIGHT_STRICT_BUILD="0")
    expect(not list(kernels.glob("lib/*")), "a failed build left the old libraries")


def missing_extras_give_a_command(python):
    # Users import gymnax themselves, and dm-control may need another Python.
    extras = [extra for extra in EXTRAS if extra not in ("gymnax", "dm-control")]
    for extra, refusal in Bare(python, wheel()).refusals(*extras).items():
        is_clear = refusal and f'pip install ".[{extra}]"' in refusal and "\n" not in refusal
        expect(is_clear, f"without {extra}: {refusal}")


def the_commands_work(python, extra="pettingzoo"):
    """Type each command that the error gives, with pip itself."""
    commands = re.findall(r'pip install "[^"]+"', Bare(python, wheel()).refusals(extra)[extra])
    expect(commands, "the error gives no command")
    for command in commands:
        bare = Bare(python, wheel(), "pip")
        run(bare.bin / "python", "-m", *shlex.split(command), "--no-compile", folder="clone")
        bare.expect_working(extra)


def an_extra_works_alone(python, extra):
    shutil.rmtree("runs/search", ignore_errors=True)
    Bare(python, f"{wheel()}[{extra}]").expect_working(extra)


def checks(pythons):
    yield "archives", archives_hold_the_sources
    yield "dependencies", imports_match_the_dependencies
    oldest = ("--resolution", "lowest-direct", "--requirements", "clone/pyproject.toml", wheel())
    yield f"{pythons[0]} oldest", the_main_job_runs, pythons[0], *oldest
    yield f"{pythons[0]} no compiler", a_missing_compiler_gives_the_plain_path, pythons[0]
    yield f"{pythons[0]} editable", an_editable_install_is_never_stale, pythons[0]
    for python in pythons:
        yield f"{python} git", the_main_job_runs, python, f"git+{Path('clone').resolve().as_uri()}"
        yield f"{python} wheel", the_main_job_runs, python, wheel()
        yield f"{python} missing", missing_extras_give_a_command, python
        yield f"{python} commands", the_commands_work, python
        for extra in EXTRAS:
            yield f"{python} {extra}", an_extra_works_alone, python, extra


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="commands or paths, the oldest first")
    parser.add_argument("--only", default="", help="a pattern for the names of checks")
    arguments = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "ROLLWRIGHT_KERNELS"):
            os.environ.pop(name, None)
        os.environ.setdefault("ROLLWRIGHT_CACHE", f"{scratch}/programs")
        os.environ.setdefault("PYTHONPYCACHEPREFIX", f"{scratch}/bytecode")
        os.environ["ROLLWRIGHT_STRICT_BUILD"] = "1"
        os.environ["MINARI_DATASETS_PATH"] = f"{scratch}/datasets"
        run("git", "clone", ROOT, "clone")
        run(*UV, "build", "--out-dir", "dist", "clone")  # the wheel is built from the sdist
        write_other_libraries_files()
        for name, check, *values in checks(arguments.pythons):
            if re.search(arguments.only, name):
                try:
                    print(f"ok      {name}  {check(*values) or ''}".rstrip(), flush=True)
                except CheckError as error:
                    failures += 1
                    print(f"FAILED  {name}\n{error}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

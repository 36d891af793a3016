"""What to tell a user whose id Gymnasium does not know."""

import difflib
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import gymnasium

from rollwright.envs.host.separate import FOR_GAMES

PETTINGZOO = ("atari", "butterfly", "classic", "mpe", "sisl")
"""The namespaces of its ids."""

_PACKAGES = {
    "minigrid": r"(MiniGrid|BabyAI)-",
    "highway_env": r"(highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn)\b",
    "gymnasium_robotics": r"Fetch|Hand[A-Z]|(Point|Ant)Maze|Adroit|FrankaKitchen",
    "panda_gym": r"Panda[A-Z]",
    "pybullet_envs_gymnasium": r"\w+BulletEnv",
    "ale_py": r"\w+(Deterministic|-ram)-v",
}
"""How the ids of well-known packages begin. Many are put together as they are registered."""


def unregistered(env_id: str) -> str:
    """Name the package that has this id, or else the nearest spelling."""
    problem = f"Unknown environment {env_id!r}."
    if env_id.partition("/")[0] in PETTINGZOO or re.fullmatch(r"[a-z_]+_v\d+", env_id):
        return f"{problem} It looks like a PettingZoo game, such as classic/rps-v2. {FOR_GAMES}"
    known = (name for name, start in _PACKAGES.items() if re.match(start, env_id))
    package = next(known, None) or next(_installed_with(env_id), None)
    if package is not None and package not in sys.modules:
        install = "" if importlib.util.find_spec(package) else ", which is not installed"
        cure = f"Import that first, or name both: {package}:{env_id}."
        return f"{problem} It comes from {package}{install}. {cure}"
    by_folded = {name.lower(): name for name in gymnasium.registry}
    if nearest := difflib.get_close_matches(env_id.lower(), by_folded, n=1, cutoff=0.75):
        return f"{problem} Did you mean {by_folded[nearest[0]]!r}?"
    return f"{problem} If a package registers it, import that first, or write package:{env_id}."


def _installed_with(env_id: str) -> Iterator[str]:
    """Packages for Gymnasium that register it, by their source. None of them is imported."""
    from importlib import metadata  # noqa: PLC0415 - it is slow to import

    quoted = re.compile(rf"""["']{re.escape(env_id)}["']""".encode())
    for distribution in metadata.distributions():
        if any(need.lower().startswith("gymnasium") for need in distribution.requires or ()):
            for file in distribution.files or ():
                if file.name == "__init__.py" and (path := Path(str(file.locate()))).is_file():
                    source = path.read_bytes()
                    if b"register" in source and quoted.search(source):
                        yield ".".join(file.parts[:-1])

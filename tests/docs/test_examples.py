import ast
import re
import runpy

import pytest

import rollwright as rw
from tests.docs.pages import ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
# Random play scores about 22 on CartPole, −200 on MountainCar, −39 on ReachTheOrigin and
# under −100 on CliffWalking, whose best is −13.
# Pendulum's is about −1,200, the bandit's 5, Shortcuts' safe road's 1, and a still point's −20.
LEAST_SCORE = {
    "offline": -400,
    "median_sac": -400,
    "lagrangian": 20,
    "risk": 0.5,
    "continual": -0.05,
    "self_play": 0.8,
    "rl2": 6.5,
    "reptile": -8,
    "reward_fn": -170,
    "compiled_env": -6,
    "own_loop": -18,
    "replay_learner": -18,
}


LONG = ("adversary", "curiosity", "custom_replay", "median_sac", "offline", "reptile", "self_play")
MARKS = dict.fromkeys(LONG, pytest.mark.long) | {"risk": [pytest.mark.long, pytest.mark.optimised]}


@pytest.mark.parametrize(
    "path", [pytest.param(p, marks=MARKS.get(p.stem, ()), id=p.stem) for p in EXAMPLES]
)
def test_an_example_learns_its_task(path):
    names = runpy.run_path(str(path))
    assert names["result"].mean > LEAST_SCORE.get(path.stem, 200)
    if path.stem == "lagrangian":
        assert names["played"].extras["cost"].mean() < 0.25


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_public_names_only(path):
    text = path.read_text()
    assert len(text.splitlines()) < 40
    assert not re.search(r"(from|import) rollwright\.|\._engine\b", text)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "rw":
            assert node.attr in rw.__all__

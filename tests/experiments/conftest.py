import shutil
import sys
from pathlib import Path

import gymnasium
import pytest

from rollwright import registry


@pytest.fixture
def mine(monkeypatch, tmp_path_factory):
    """A user who has named nothing yet, with the module `mine` in the current folder."""
    shutil.copy(Path(__file__).with_name("users_module.py"), "mine.py")
    monkeypatch.setenv("ROLLWRIGHT_TRUST", str(tmp_path_factory.mktemp("home") / "trusted.txt"))
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each not in ("", ".")])
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    yield
    for name in ("mine", "theirs"):
        sys.modules.pop(name, None)
    gymnasium.registry.pop("Counter-v0", None)

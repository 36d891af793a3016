import re
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs" / "from-sb3.md"
SCRIPTS = re.findall(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("index", range(max(len(SCRIPTS), 3)))
def test_a_script_in_the_migration_guide_meets_its_own_assertions(index):
    assert "\nassert " in SCRIPTS[index]
    exec(compile(SCRIPTS[index], str(GUIDE), "exec"), {})

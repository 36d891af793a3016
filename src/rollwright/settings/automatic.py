"""Settings whose default follows the run, so that a short run reaches them too."""

from typing import Any

from rollwright.settings.declaration import Check, Expected


def or_auto(check: Check) -> Check:
    """The same check, which also takes "auto"."""

    def check_unless_auto(value: Any) -> Any:
        try:
            return value if isinstance(value, str) and value == "auto" else check(value)
        except Expected as expected:
            raise Expected(f'"auto" or {expected}') from None

    return check_unless_auto


def steps_in(total: int, setting: float | str, *, least: int = 0, usual: int) -> int:
    """What a setting stands for in a run of `total` steps.

    A whole number is itself, and a fraction is that share of the run, but at `least` so many
    steps. "auto" is a tenth, up to the `usual` number.
    """
    if isinstance(setting, str):
        return min(max(total // 10, least), usual)
    return setting if isinstance(setting, int) else max(round(setting * total), least)

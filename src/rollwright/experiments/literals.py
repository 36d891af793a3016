"""The Python that RL Zoo's files hold in strings, read as data. Nothing is evaluated."""

import ast
import re
from typing import Any

from rollwright.errors import SettingError
from rollwright.experiments.yaml_files import LONGEST_NUMBER

_LONGEST = 10_000
_MOST = 10**LONGEST_NUMBER
_CLASS = re.compile(r"((th|torch)\.)?(nn|optim)\.(?P<name>\w+)|(?P<bare>[A-Z]\w*)")


def parse(text: str) -> Any:
    """Literals and `dict(...)`. A class, such as `nn.ReLU` or `RMSpropTFLike`, gives its name."""
    if len(text) > _LONGEST:
        raise SettingError(f"This text is longer than the limit of {_LONGEST:,} characters.")
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except SettingError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "it is malformed")
        raise SettingError(f"Cannot read {text!r:.80}: {cause}.") from None


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(int(value)) | ast.UnaryOp(_, ast.Constant(int(value))) if value > _MOST:
            raise SettingError(f"A number has more than {LONGEST_NUMBER} digits.")
        case ast.Constant(None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, items) if None not in keys:
            return _dictionary([str(_value(key)) for key in keys], items)
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            names = [str(each.arg) for each in keywords]
            return _dictionary(names, [each.value for each in keywords])
    assert node is not None
    if found := _CLASS.fullmatch(ast.unparse(node)):
        return found["name"] or found["bare"]
    raise SettingError(
        f"{ast.unparse(node):.80} is code, which a config file never runs. Use numbers, strings, "
        "lists, dict(...) and names such as nn.ReLU."
    )


def _dictionary(names: list[str], items: list[ast.expr]) -> dict[str, Any]:
    for name in (name for index, name in enumerate(names) if name in names[:index]):
        raise SettingError(f"{name} is given twice.")
    return dict(zip(names, map(_value, items), strict=True))

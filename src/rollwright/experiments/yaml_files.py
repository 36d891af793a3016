"""YAML as people type it. Only plain data is ever built."""

import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from rollwright.errors import SettingError, StorageError
from rollwright.storage import text as text_files

LARGEST_FILE = 2**20
MOST_VALUES = 100_000
DEEPEST = 50
LONGEST_NUMBER = 100
_CHARACTERS_IN_A_VALUE = 64  # longer text counts as several, or its aliases could fill the memory


class Keyed(dict[Any, Any]):
    """A mapping that remembers the line of each key."""

    def __init__(self, *contents: Any) -> None:
        super().__init__(*contents)
        self.lines: dict[Any, int] = {}


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, and refuses a key that is given twice."""

    def construct_keyed(self, node: yaml.MappingNode) -> Keyed:
        mapping = Keyed(self.construct_mapping(node, deep=True))  # which writes out any `<<`
        mapping.lines = {str(key.value): key.start_mark.line + 1 for key, _ in node.value}
        return mapping

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is given twice", key.start_mark
                )
            seen.add(key.value)
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if re.search("[\ud800-\udfff]", node.value):  # an escape can spell what no file can hold
            raise yaml.MarkedYAMLError(None, None, "this is half a character", node.start_mark)
        return node

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """YAML 1.1 would read 010 as octal, and 1:30 in base 60."""
        text, is_whole = node.value.replace("_", ""), node.tag.endswith("int")
        try:
            if ":" in text:
                return node.value
            if len(text) > LONGEST_NUMBER:
                raise ValueError(text)
            if is_whole and text.lstrip("+-").isdigit():
                return int(text)
            return self.construct_yaml_int(node) if is_whole else self.construct_yaml_float(node)
        except (ValueError, IndexError):
            problem = f"{node.value!r:.40} is not a usable number"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_keyed)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)[eE][-+]?\d+$|[-+]\.\d+$"),
    list("-+.0123456789"),
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"None$"), ["N"])
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?\d+$"), list("-+0"))
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def parse(text: str, where: str) -> Any:
    """One document. `where` names its source in errors."""
    try:
        _skim(text, where)
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        values, levels = _extent(node, {})
        if values > MOST_VALUES:
            raise SettingError(f"{where} expands to more than {MOST_VALUES:,} values.")
        if levels > DEEPEST:
            raise SettingError(f"{where} is nested more than {DEEPEST} deep.")
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = _odd_space(text)
        raise SettingError(f"{where}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise SettingError(f"{where}, line {line_number}: {error.reason}.") from None
    except RecursionError:
        raise SettingError(
            f"{where} is not usable YAML: it holds itself, or is nested more than {DEEPEST} deep."
        ) from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        if isinstance(error, SettingError):
            raise
        raise SettingError(f"{where} is not usable YAML: {str(error).splitlines()[0]}.") from None


def _odd_space(text: str) -> str:
    """What a paste from a web page or an editor's tab key leaves, unseen."""
    if (found := re.search(r"^ *[\t\xa0]|:\xa0", text, re.MULTILINE)) is None:
        return ""
    line = text.count("\n", 0, found.end()) + 1
    return f" Line {line} has a tab or a no-break space, where YAML needs plain spaces."


def _skim(text: str, where: str) -> None:
    """Refuse too much at the speed of PyYAML's C parser. Mistakes are left to the real reading."""
    values = depth = 0
    with contextlib.suppress(yaml.YAMLError):
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            values += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if values > MOST_VALUES:
                raise SettingError(f"{where} holds more than {MOST_VALUES:,} values.")
            if depth > DEEPEST:
                raise SettingError(f"{where} is nested more than {DEEPEST} deep.")


def _extent(node: yaml.Node, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """How many values and levels there would be with every alias written out."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // _CHARACTERS_IN_A_VALUE, 0
    if id(node) not in known:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        values, levels = zip((0, 0), *(_extent(child, known) for child in children), strict=True)
        known[id(node)] = 1 + sum(values), 1 + max(levels)
    return known[id(node)]


def read(path: Path) -> Any:
    """The one document in a file."""
    try:
        return parse(text_files.read(path, LARGEST_FILE), str(path))
    except StorageError as error:
        raise SettingError(str(error)) from None

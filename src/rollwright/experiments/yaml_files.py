"""YAML as people type it. Only plain data is ever built."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from rollwright.errors import SettingError

LARGEST_FILE = 2**20
MOST_VALUES = 100_000


class Keyed(dict[Any, Any]):
    """A mapping that remembers the line of each key."""

    lines: dict[Any, int]


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, and refuses a key that is given twice."""

    def construct_keyed(self, node: yaml.MappingNode) -> Keyed:
        lines = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in lines:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is given twice", key.start_mark
                )
            lines[str(key.value)] = key.start_mark.line + 1
        mapping = Keyed(self.construct_mapping(node, deep=True))
        mapping.lines = lines
        return mapping

    def construct_whole(self, node: yaml.ScalarNode) -> int:
        # YAML 1.1 would read 010 as octal, 8.
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_keyed)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+$|[-+]\.\d+$"),
    list("-+.0123456789"),
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"None$"), ["N"])
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole)


def parse(text: str, where: str) -> Any:
    """One document. `where` names its source in errors."""
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is not None and _size(node, {}) > MOST_VALUES:
            raise SettingError(f"{where} expands to more than {MOST_VALUES:,} values.")
        return None if node is None else loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingError(f"{where}{line}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        if isinstance(error, SettingError):
            raise
        raise SettingError(f"{where} is not usable YAML: {str(error).splitlines()[0]}.") from None


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    """How many values there would be with every alias written out."""
    if id(node) not in known:
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]


def read(path: Path) -> Any:
    """A file in UTF-8, or in UTF-16 with a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > LARGEST_FILE:
        raise SettingError(f"{path} is larger than the limit of {LARGEST_FILE:,} bytes.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return parse(data.decode("utf-16" if is_wide else "utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise SettingError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as such."
        ) from None

"""YAML 1.2, read as plain data and written so that it reads back the same."""

import contextlib
import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, composer, constructor, error, reader, representer, resolver
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.tag import Tag

from rollwright.errors import SettingError, StorageError
from rollwright.settings.declaration import Check, Expected
from rollwright.storage import text as text_files

LARGEST_FILE = 2**20
MOST_VALUES = 100_000
DEEPEST = 50
LONGEST_NUMBER = 100
_CHARACTERS_IN_A_VALUE = 64  # longer text counts as several, or its aliases could fill the memory
_TAG = "tag:yaml.org,2002:"
_SWITCHES = ("yes", "no", "on", "off")
_WORDS = {"None": "null"} | {w: "bool" for s in _SWITCHES for w in (s, s.title(), s.upper())}
"""What people mean by these, though to YAML 1.2 they are text."""


class Keyed(dict[Any, Any]):
    """A mapping that remembers the line of each key."""

    def __init__(self, *contents: Any) -> None:
        super().__init__(*contents)
        self.lines: dict[Any, int] = {}


def _refusal(node: Any, problem: str) -> Exception:
    return error.MarkedYAMLError(None, None, problem, node.start_mark)


class _Resolver(resolver.VersionedResolver):
    processing_version = (1, 2)  # whatever a file declares: in 1.1, 010 is 8

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        if value in _WORDS:
            return Tag(suffix=_TAG + _WORDS[value])
        # ruamel takes .5e3 for text, and has tags for dates and = that YAML 1.2 has not.
        tag = super().resolve(kind, re.sub(r"^([-+]?)(?=\.\d)", r"\g<1>0", value), implicit)
        return self.DEFAULT_SCALAR_TAG if str(tag).endswith(("timestamp", "value")) else tag


class _Composer(composer.Composer):
    """Keeps to the limits as it reads, counting each alias as if it were written out."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._values = self._level = self._deepest = 0
        self._extents: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, values, deepest = self.parser.peek_event(), self._values, self._deepest
        self._deepest = self._level
        if isinstance(event, AliasEvent):
            node = super().compose_node(parent, index)
            if id(node) not in self._extents:
                raise _refusal(event, f"{event.anchor} holds itself")
            self._count(event, *self._extents[id(node)])
        else:
            text = getattr(event, "value", None)
            self._count(event, 1 + len(text or "") // _CHARACTERS_IN_A_VALUE, int(text is None))
            self._level += 1
            node = super().compose_node(parent, index)
            self._level -= 1
            self._extents[id(node)] = self._values - values, self._deepest - self._level
            _require_sound(node)
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, event: Any, values: int, levels: int) -> None:
        self._values, self._deepest = self._values + values, self._level + levels
        if self._values > MOST_VALUES:
            raise _refusal(event, f"it expands to more than {MOST_VALUES:,} values")
        if self._deepest > DEEPEST:
            raise _refusal(event, f"it is nested more than {DEEPEST} deep")


def _require_sound(node: Node) -> None:
    if isinstance(node, MappingNode):
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, ScalarNode)):
            if key.value in seen:
                raise _refusal(key, f"{key.value} is given twice")
            seen.add(key.value)
    elif isinstance(node, ScalarNode) and re.search("[\ud800-\udfff]", node.value):
        raise _refusal(node, "this is half a character")  # an escape can spell one


class _Constructor(constructor.SafeConstructor):
    """Python's tags, which RL Zoo saves, become plain data too."""

    def construct_keyed(self, node: MappingNode) -> Keyed:
        mapping = Keyed(self.construct_mapping(node, deep=True))  # which writes out any `<<`
        mapping.lines = {str(key.value): key.start_mark.line + 1 for key, _ in node.value}
        return mapping

    def construct_number(self, node: ScalarNode) -> int | float:
        is_whole = str(node.tag).endswith("int")
        try:
            if len(node.value) > LONGEST_NUMBER:
                raise ValueError(node.value)
            return self.construct_yaml_int(node) if is_whole else self.construct_yaml_float(node)
        except (ValueError, IndexError):
            raise _refusal(node, f"{node.value!r:.40} is not a usable number") from None

    def construct_ordered(self, node: SequenceNode) -> Keyed:
        """An `OrderedDict` is saved as its one argument, a list of pairs."""
        match node:
            case SequenceNode(value=[SequenceNode(value=items)]) if all(
                isinstance(item, SequenceNode) and len(item.value) == 2 for item in items
            ):
                mapping = MappingNode(f"{_TAG}map", [tuple(item.value) for item in items])
                _require_sound(mapping)
                return self.construct_keyed(mapping)
        raise _refusal(node, "an OrderedDict must hold a list of pairs")

    def construct_name(self, name: str, node: Node) -> str:
        """PyTorch's and SB3's classes by the names that settings know, others in full."""
        is_known = re.match(
            r"torch\.|stable_baselines3\.common\.(sb2_compat|buffers)|.*\.her\.", name
        )
        return name.rpartition(".")[2] if is_known else name

    def construct_undefined(self, node: Node) -> None:
        raise _refusal(node, f"{str(node.tag).replace(_TAG, '!!'):.80} is not plain data")


for _name, _construct in {
    "map": _Constructor.construct_keyed,
    "int": _Constructor.construct_number,
    "float": _Constructor.construct_number,
    "python/tuple": _Constructor.construct_yaml_seq,
    "python/object/apply:collections.OrderedDict": _Constructor.construct_ordered,
}.items():
    _Constructor.add_constructor(_TAG + _name, _construct)
_Constructor.add_multi_constructor(f"{_TAG}python/name:", _Constructor.construct_name)
_Constructor.add_constructor(None, _Constructor.construct_undefined)


class _Representer(representer.SafeRepresenter):
    """For readers of YAML 1.1 too, to which 1e-05 is text and 1:30 a number."""

    def represent_float(self, data: float) -> ScalarNode:
        node = super().represent_float(data)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node

    def represent_str(self, data: str) -> ScalarNode:
        style = '"' if not data.isprintable() else "'" if re.match(r"[-+.=?:\d]", data) else None
        return self.represent_scalar(f"{_TAG}str", data, style)


_Representer.add_representer(float, _Representer.represent_float)
_Representer.add_representer(str, _Representer.represent_str)


def _yaml() -> YAML:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Composer = _Resolver, _Composer
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.default_flow_style, yaml.width = False, LARGEST_FILE
    yaml.sort_base_mapping_type_on_output = False
    return yaml


def dump(values: Any) -> str:
    """Plain data, in its own order."""
    _yaml().dump(values, text := io.StringIO())
    return text.getvalue()


def parse(text: str, where: str) -> Any:
    """One document. `where` names its source in errors."""
    try:
        return _yaml().load(text)
    except error.MarkedYAMLError as mistake:
        line = f", line {mistake.problem_mark.line + 1}" if mistake.problem_mark else ""
        raise SettingError(f"{where}{line}: {mistake.problem}.{_odd_space(text)}") from None
    except reader.ReaderError as mistake:
        line_number = text.count("\n", 0, mistake.position) + 1
        raise SettingError(f"{where}, line {line_number}: {mistake.reason}.") from None
    except Exception as mistake:  # noqa: BLE001 - ruamel lets out KeyError, AssertionError and more
        cause = str(mistake).partition("\n")[0]
        raise SettingError(f"{where} is not usable YAML: {cause}.") from None


def _odd_space(text: str) -> str:
    """What a paste from a web page or an editor's tab key leaves, unseen."""
    if (found := re.search(r"^ *[\t\xa0]|:\xa0", text, re.MULTILINE)) is None:
        return ""
    line = text.count("\n", 0, found.end()) + 1
    return f" Line {line} has a tab or a no-break space, where YAML needs plain spaces."


def read(path: Path) -> Any:
    """The one document in a file."""
    try:
        return parse(text_files.read(path, LARGEST_FILE), str(path))
    except StorageError as mistake:
        raise SettingError(str(mistake)) from None


def as_meant(value: Any, check: Check) -> Any:
    """`value`; but if `check` refuses it for the quotes around "50000" or "true", without them."""
    with contextlib.suppress(SettingError, Expected):
        check(value)
        return value
    with contextlib.suppress(SettingError, Expected):
        check(bare := _unquoted(value))
        return bare
    return value


def _unquoted(value: Any) -> Any:
    if isinstance(value, dict):
        mapping = Keyed({key: _unquoted(item) for key, item in value.items()})
        mapping.lines = getattr(value, "lines", {})
        return mapping
    if isinstance(value, list):
        return [*map(_unquoted, value)]
    if isinstance(value, str) and re.fullmatch(r" *[-+.\w]+ *", value):
        return bare if isinstance(bare := parse(value, "A value"), int | float) else value
    return value

"""YAML as dicts, lists and text. No type is guessed, so `007`, `1.10` and `no` stay as they were typed."""

import re
import warnings
from collections.abc import Collection
from itertools import chain, pairwise
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.scanner import Scanner

from asyncrunner.config.fields import Unquoted
from asyncrunner.config.text_file import Keys, TextFile

MAX_DEPTH = 50
MAX_VALUES = 2_000_000  # counting each use of an alias, which is what makes a small file large
_CHARACTERS_PER_VALUE = 100  # a long text counts for several

_SYNTAX_CURE = (
    "check the indentation (spaces, not tabs), and put text that has `: ` or ` #` or starts with a sign in quotes"
)
_HASH_IN_TEXT = re.compile(r"(?: *:)?[ \t]+#[^\s#]")  # a comment usually has a space after its sign


def read_yaml(file: TextFile, free_text: Collection[str] = ()) -> Any:
    """Under the keys in `free_text`, it refuses text that YAML would cut at a ` #` or split at a comma by surprise."""
    text = file.read_document()
    yaml = YAML(typ="base", pure=True)
    yaml.Scanner = _ShallowScanner
    try:
        with warnings.catch_warnings(action="ignore"):
            documents = [node for node in yaml.compose_all(text) if node.value != ""]
    except MarkedYAMLError as error:
        # An unclosed quote or bracket is noticed far from where it was opened.
        unclosed = error.context_mark and any(word in str(error.context) for word in ("quoted", "flow", "simple key"))
        mark = error.context_mark if unclosed else error.problem_mark or error.context_mark
        cure = "replace the file's no-break spaces with plain ones" if "\xa0" in text else _SYNTAX_CURE
        raise file.error(f"this is not YAML: {error.problem}; {cure}", mark.line + 1) from None
    except (YAMLError, ValueError, AssertionError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise file.error(f"this is not YAML: {str(error).splitlines()[0]}; remove it", line) from None
    except RecursionError:
        raise file.error(f"it is nested more than {MAX_DEPTH} deep", 1) from None
    if len(documents) > 1:
        raise file.error("a second document starts here; remove the `---` before it", documents[1].start_mark.line + 1)
    return _Converter(file, text, free_text).convert(documents[0], ()) if documents else None


class _ShallowScanner(Scanner):
    """Stops at brackets nested too deeply. The usual scanner looks back over all at each token, which takes seconds."""

    def fetch_flow_collection_start(self, *arguments: Any, **named: Any) -> None:
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(*arguments, **named)


class _Converter:
    """Turns YAML's nodes into plain values, and notes each key's line in the file."""

    def __init__(self, file: TextFile, text: str, free_text: Collection[str]) -> None:
        self._file = file
        self._text = text
        self._free_text = free_text
        self._sizes: dict[tuple[int, int], int] = {}  # by node and depth, since an alias may lie deeper than its anchor

    def convert(self, node: Node, keys: Keys) -> Any:
        line = node.start_mark.line + 1
        if not keys and self._size(node, 0) > MAX_VALUES:
            raise self._file.error(f"it has over {MAX_VALUES:,} values; use fewer aliases, or a .jsonl file", line)
        self._file.lines.setdefault(keys, line)
        if self._text.startswith("!", node.start_mark.index) and node.start_mark.index < node.end_mark.index:
            raise self._file.error("YAML would drop the ! as a tag; put text that starts with it in quotes", line)
        if self._is_free_text(keys):
            self._refuse_cuts(node, line)
        if isinstance(node, ScalarNode):
            return Unquoted(node.value) if node.style is None else node.value
        if not isinstance(node, MappingNode):
            return [self.convert(item, (*keys, position)) for position, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line, key = key_node.start_mark.line + 1, key_node.value
            if not isinstance(key_node, ScalarNode):
                raise self._file.error("a key must be text; put a value that starts with { or [ in quotes", line)
            if key in own:
                first = self._file.lines[(*keys, key)]
                raise self._file.error(f"{key!r} is already set on line {first}; remove one", line)
            if key == "<<" and key_node.style is None:
                merged = self._merged(value_node, keys) | merged
            else:
                self._file.lines[(*keys, key)] = line
                if value_node.value == "" and self._is_free_text((*keys, key)):
                    self._refuse_hash_after(key_node, line)  # a value that is dropped whole has no place in the text
                own[key] = self.convert(value_node, (*keys, key))
        return merged | own

    def _is_free_text(self, keys: Keys) -> bool:
        return any(key in self._free_text for key in keys)

    def _refuse_cuts(self, node: Node, line: int) -> None:
        if _is_plain(node):
            self._refuse_hash_after(node, line)
        if isinstance(node, SequenceNode):
            in_line = [(a, b) for a, b in pairwise(node.value) if a.end_mark.line == b.start_mark.line]
            tight = [(a, b) for a, b in in_line if a.end_mark.index + 1 == b.start_mark.index]
            for a, b in tight if len(tight) < len(in_line) else ():  # no space at all is a style
                if _is_plain(a) and _is_plain(b):
                    word = f"{a.value},{b.value}"
                    raise self._file.error(
                        f"YAML would split {word!r} at the comma; put it in quotes, or a space after the comma", line
                    )

    def _refuse_hash_after(self, node: Node, line: int) -> None:
        if _HASH_IN_TEXT.match(self._text, node.end_mark.index):
            raise self._file.error(
                "YAML would drop all from the # on; put the text in quotes, or start a comment with `# `", line
            )

    def _merged(self, node: Node, keys: Keys) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for source in node.value if isinstance(node, SequenceNode) else [node]:
            if not isinstance(source, MappingNode):
                raise self._file.error("`<<` takes a mapping, as in `<<: *defaults`", node.start_mark.line + 1)
            merged = self.convert(source, keys) | merged
        return merged

    def _size(self, node: Node, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise self._file.error(f"it contains itself, or is nested over {MAX_DEPTH} deep", node.start_mark.line + 1)
        if isinstance(node, ScalarNode):
            return 1 + len(node.value) // _CHARACTERS_PER_VALUE
        place = (id(node), depth)
        if place not in self._sizes:
            children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
            self._sizes[place] = 1 + sum(self._size(child, depth + 1) for child in children)
        return self._sizes[place]


def _is_plain(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.style is None

"""Galaxy's XML macros: imports, tokens, `expand` and `yield`, within bounds."""

from collections.abc import Iterator
from os.path import dirname, expanduser, isfile, join

from asyncrunner.config.text_file import TextFile
from asyncrunner.galaxy.job_conf.xml_file import MAX_DEPTH, Element, read_xml
from asyncrunner.model.errors import suggest

MAX_IMPORTS = 100
MAX_SIZE = 20_000_000  # characters written, counting each use of a macro, which is what makes a small file large
_SIZE_OF_ELEMENT = 50


def expand_macros(file: TextFile, root: Element) -> Element:
    return _Expander(file).document(root)


class _Expander:
    """Expands the macros of one job_conf, and stops if the result grows too large."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._macros: dict[str, Element] = {}
        self._tokens: dict[str, str] = {}
        self._size = self._imports = 0

    def document(self, root: Element) -> Element:
        for section in root.all("macros"):
            self._define(section, None)
            for name in self._tokens:  # which may be made of other tokens
                text = self._tokens[name]
                if name in text:
                    raise self._file.error(f"the token {name!r} contains itself; write its value out", section.line)
                self._tokens |= {key: self._replace(v, {name: text}, section.line) for key, v in self._tokens.items()}
        root.children = [child for child in root.children if child.tag != "macros"]
        return self._copy(next(self._expand(root, (), 0), root), self._tokens, {}, 0)

    def _define(self, section: Element, line: int | None) -> None:
        """`line` is that of the import which led here, since problems are told by the lines of the job_conf."""
        for element in section.all("import"):
            path, at = join(dirname(expanduser(self._file.name)), element.text.strip()), line or element.line
            self._imports += 1
            if self._imports > MAX_IMPORTS:
                raise self._file.error(f"there are over {MAX_IMPORTS} imports; does a file import itself?", at)
            if not isfile(path):
                raise self._file.error(f"there is no file {path}; an import's path is relative to the job_conf", at)
            self._define(read_xml(TextFile(path), at), at)
        for element in section.children:
            kind = element.attributes.get("type", "xml") if element.tag == "macro" else element.tag
            if kind in ("xml", "token") and not element.attributes.get("name"):
                raise self._file.error(f"this {element.tag} has no `name`; add one", element.line)
            if kind == "xml":
                self._macros[element.attributes["name"]] = element
            elif kind == "token":
                self._tokens[element.attributes["name"]] = element.text

    def _expand(self, element: Element, within: tuple[str, ...], depth: int) -> Iterator[Element]:
        self._count(0, element.line, depth)
        children = [new for child in element.children for new in self._expand(child, within, depth + 1)]
        if element.tag != "expand":
            yield Element(element.tag, element.attributes, element.line, element.text, children)
            return
        name = element.attributes.get("macro", "")
        if name not in self._macros:
            raise self._file.error(f"there is no macro {name!r}; {suggest(name, self._macros)}", element.line)
        if name in within:
            raise self._file.error(f"the macro {name!r} expands itself; break the circle", element.line)
        yields = {child.attributes.get("name"): child.children for child in children if child.tag == "token"}
        yields[None] = [child for child in children if child.tag != "token"]
        for part in self._copy(self._macros[name], self._arguments(name, element), yields, depth).children:
            yield from self._expand(part, (*within, name), depth + 1)

    def _arguments(self, name: str, call: Element) -> dict[str, str]:
        declared = dict(self._macros[name].attributes)
        quote = declared.pop("token_quote", "@")
        defaults = {key.removeprefix("token_"): value for key, value in declared.items() if key.startswith("token_")}
        given, keys = defaults | call.attributes, [*filter(None, declared.get("tokens", "").split(",")), *defaults]
        for key in sorted(keys - given.keys()):
            raise self._file.error(f"the macro {name!r} needs the attribute {key!r}; add it", call.line)
        return {f"{quote}{key.upper()}{quote}": given[key] for key in keys}

    def _copy(
        self, element: Element, tokens: dict[str, str], yields: dict[str | None, list[Element]], depth: int
    ) -> Element:
        line = element.line
        self._count(_SIZE_OF_ELEMENT, line, depth)
        children = []
        for child in element.children:
            if child.tag == "yield" and yields:
                given = yields.get(child.attributes.get("name"), yields[None])
                children += [self._copy(each, tokens, {}, depth + 1) for each in given]
            else:
                children.append(self._copy(child, tokens, yields, depth + 1))
        attributes = {key: self._replace(value, tokens, line) for key, value in element.attributes.items()}
        return Element(element.tag, attributes, line, self._replace(element.text, tokens, line), children)

    def _replace(self, text: str, tokens: dict[str, str], line: int) -> str:
        self._count(len(text) + len(tokens), line)
        for token, value in tokens.items():
            if count := text.count(token):
                self._count(count * len(value), line)
                text = text.replace(token, value)
        return text

    def _count(self, size: int, line: int, depth: int = 0) -> None:
        self._size += size
        if self._size > MAX_SIZE or depth > 2 * MAX_DEPTH:
            raise self._file.error("its macros expand too far; nest fewer of them", line)

"""XML as elements that know their lines. No entity is ever fetched or expanded."""

from collections.abc import Iterator
from xml.parsers import expat

from msgspec import Struct

from asyncrunner.config.text_file import TextFile

MAX_DEPTH = 50


class Element(Struct):
    """An XML element, with the line on which it starts."""

    tag: str
    attributes: dict[str, str]
    line: int
    text: str = ""
    children: list["Element"] = []

    def all(self, *path: str) -> Iterator["Element"]:
        for child in self.children:
            if child.tag == path[0]:
                yield from child.all(*path[1:]) if path[1:] else [child]


def read_xml(file: TextFile, imported_at: int | None = None) -> Element:
    """The elements of an imported file all get the line of the import."""
    parser = expat.ParserCreate()
    stack = [Element("", {}, 1)]

    def start(tag: str, attributes: dict[str, str]) -> None:
        if len(stack) > MAX_DEPTH:
            raise file.error(f"it is nested more than {MAX_DEPTH} deep", parser.CurrentLineNumber)
        element = Element(tag, attributes, imported_at or parser.CurrentLineNumber)
        stack[-1].children.append(element)
        stack.append(element)

    def text(data: str) -> None:
        stack[-1].text += data

    def doctype(name: str, system: str | None, public: str | None, has_declarations: bool) -> None:
        if system or has_declarations:
            problem = "XML entities are not read; remove the DOCTYPE, and use macros or write their text in place"
            raise file.error(problem, parser.CurrentLineNumber)

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, lambda tag: stack.pop()
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = text, doctype
    try:
        parser.Parse(file.read_document(), True)
    except expat.ExpatError as error:
        cure = "close each tag and quote, and write < as &lt; and & as &amp;, in conditions too"
        raise file.error(f"this is not XML: {expat.ErrorString(error.code)}; {cure}", error.lineno) from None
    return stack[0].children[0]

"""`Open[State]` is a State to type checkers and in the OpenAPI document, but any word is read as one.

A later sidecar may know more states, causes, certainties and actions, and its records must stay readable.
"""

from typing import TYPE_CHECKING, Annotated, TypeVar, get_args

from msgspec import Meta

if TYPE_CHECKING:
    T = TypeVar("T")
    Open = Annotated[T, "or a later version's"]
else:

    class Open:
        def __class_getitem__(cls, known):
            return Annotated[str, Meta(extra_json_schema={"enum": sorted(get_args(known))})]

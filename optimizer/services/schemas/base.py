"""The base classes and field types that all request and response models share."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue

from core.protocol.chat_response import parse_message_output
from core.protocol.json_codec import DECODE_ERRORS, encode_json
from store.pagination import Page

Row = TypeVar("Row")
Item = TypeVar("Item")
MAX_INT32 = 2**31 - 1
# A label that is JSON is decoded to compare it, in one call that holds the GIL.
_MAX_LABEL_LENGTH = 2_000_000


def _convert_to_text(value: JsonValue) -> str:
    """Return a label such as 3, true or an object as text, comparable with a model's output."""
    text = value if isinstance(value, str) else encode_json(value).decode()
    if len(text) > _MAX_LABEL_LENGTH:
        raise ValueError(f"must have at most {_MAX_LABEL_LENGTH:,} characters")
    # NaN, which is how pandas exports an empty cell, is encoded as null.
    if (text == "null" and value != text) or not text.strip():
        raise ValueError("must not be empty")
    return text.encode().decode()  # Raises for a lone surrogate, which cannot be stored.


def _unwrap_reply(value: JsonValue) -> JsonValue:
    """Return the text of an assistant message without tool calls, or else `value`."""
    match value:
        case {"role": "assistant", "content": _, **fields} if not fields.get("tool_calls"):
            with suppress(*DECODE_ERRORS):
                return parse_message_output(encode_json(value))
    return value


LabelText = Annotated[Any, AfterValidator(_convert_to_text)]
OutputText = Annotated[Any, AfterValidator(_unwrap_reply), AfterValidator(_convert_to_text)]


class RequestModel(BaseModel):
    """A request body. An unknown field is an error, so that a misspelled setting is not ignored."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class ResponseModel(BaseModel):
    """A response body, serialized by alias. A field that was never set is omitted."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class ListResponse(ResponseModel, Generic[Item]):
    """One page of a list."""

    # Pydantic fails to read attribute docstrings for a parametrized class, which has no source.
    model_config = ConfigDict(use_attribute_docstrings=False)

    object: Literal["list"]
    data: list[Item]
    has_more: bool

    @classmethod
    def from_page(cls, page: Page[Row], convert_row: Callable[[Row], Item]) -> Self:
        return cls(object="list", data=list(map(convert_row, page.rows)), has_more=page.has_more)

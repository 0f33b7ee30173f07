"""Custom column types."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any

import msgspec
from pydantic import BaseModel, TypeAdapter
from sqlalchemy import JSON, Dialect, LargeBinary, String, TypeDecorator
from sqlalchemy.types import TypeEngine

from core.prompt.serialization import deserialize_block, serialize_block
from core.redactable_text import RedactableText, TextPart
from store.evidence import Evidence


class TypedJson(TypeDecorator[Any]):
    """A nullable JSON column whose values pass through `serialize` and `deserialize`."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def __init__(self, serialize: Callable[[Any], Any], deserialize: Callable[[Any], Any]) -> None:
        super().__init__()
        self.serialize, self.deserialize = serialize, deserialize

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else self.serialize(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else self.deserialize(value)


def _serialize_text(text: RedactableText) -> Any:
    return msgspec.to_builtins(text.parts)


def _deserialize_text(value: Any) -> RedactableText:
    return RedactableText(*msgspec.convert(value, list[TextPart]))


def build_struct_json(struct_type: type[msgspec.Struct]) -> TypedJson:
    return TypedJson(msgspec.to_builtins, lambda value: msgspec.convert(value, struct_type))


def build_model_json(model_type: type[BaseModel]) -> TypedJson:
    return TypedJson(model_type.model_dump, model_type.model_validate)


BLOCK_JSON = TypedJson(serialize_block, deserialize_block)
EVIDENCE_JSON = TypedJson(
    lambda evidence: evidence.model_dump(exclude_unset=True),
    TypeAdapter[Evidence](Evidence).validate_python,
)
TEXT_JSON = TypedJson(_serialize_text, _deserialize_text)
TEXT_LIST_JSON = TypedJson(
    lambda texts: list(map(_serialize_text, texts)),
    lambda values: list(map(_deserialize_text, values)),
)


class EnumValue(TypeDecorator[StrEnum]):
    """A string column of enum values. Unlike a native enum, a new member needs no migration."""

    impl = String
    cache_ok = True

    def __init__(self, enum_type: type[StrEnum]) -> None:
        super().__init__()
        self.enum_type = enum_type

    def process_bind_param(self, value: StrEnum | None, dialect: Dialect) -> str | None:
        return None if value is None else self.enum_type(value).value

    def process_result_value(self, value: str | None, dialect: Dialect) -> StrEnum | None:
        return None if value is None else self.enum_type(value)


class UserText(TypeDecorator[str]):
    """Arbitrary text. PostgreSQL's text type rejects NUL, so there it is stored as bytes."""

    impl = String
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return LargeBinary() if dialect.name == "postgresql" else String()

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | bytes | None:
        return value.encode() if value is not None and dialect.name == "postgresql" else value

    def process_result_value(self, value: str | bytes | None, dialect: Dialect) -> str | None:
        return value.decode() if isinstance(value, bytes) else value

"""The file format of a bundle: one version, with what another server needs to serve it."""

import hashlib
import json
from typing import Annotated, Any

import msgspec

from core.errors import InvalidRequestError
from core.prompt.request_template import RequestTemplate
from core.protocol.json_codec import BYTE_ORDER_MARK, DECODE_ERRORS
from core.protocol.json_limits import validate_json_structure

FORMAT_NAME, FORMAT_VERSION = "shotcaller-bundle", 1
_MAX_VALUES = 1_000_000

_Name = Annotated[str, msgspec.Meta(max_length=500, pattern=r"^[^\x00]+$")]


class Bundle(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The field names are the file's keys, in its order. A change needs a new format version."""

    format: str = FORMAT_NAME
    format_version: Annotated[int, msgspec.Meta(ge=1)] = FORMAT_VERSION
    task: _Name
    version: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    method: _Name | None
    model: _Name | None
    contains_shared_text: bool
    """Whether the block quotes shareable examples, or text that was derived from them."""
    contains_inferred_text: bool
    """Whether the template has text that was inferred from traffic, and not set by an operator."""
    instruction: str | None
    rubric: str | None
    scorer: str | None
    """These three are the task's settings. A task that an import creates gets them."""
    template: RequestTemplate | None
    evidence: dict[str, Any] | None
    block: dict[str, Any]
    checksum: str = ""

    def __post_init__(self) -> None:
        if self.template and not (self.template.system_pattern and self.template.user_pattern):
            raise ValueError("a pattern of its `template` is empty")


def encode_bundle(bundle: Bundle) -> bytes:
    """Return the same bytes for the same version, with one value on each line."""
    fields = msgspec.to_builtins(bundle)
    fields["checksum"] = _compute_checksum(fields)
    return (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode()


def decode_bundle(data: bytes) -> Bundle:
    """Raise `InvalidRequestError` unless `data` is a whole bundle of a known format version."""
    validate_json_structure(data, _MAX_VALUES)
    try:
        fields = msgspec.json.decode(data.removeprefix(BYTE_ORDER_MARK))
    except DECODE_ERRORS as error:
        raise InvalidRequestError(
            f"The bundle is damaged: it is not valid JSON. {error}."
        ) from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT_NAME:
        raise InvalidRequestError("The file is not a bundle. Write one with `export --bundle`.")
    if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
        raise InvalidRequestError(
            f"The bundle has the newer format version {version}, and this server reads up to "
            f"{FORMAT_VERSION}. Upgrade Shotcaller."
        )
    if fields.get("checksum") != _compute_checksum(fields):
        raise InvalidRequestError(
            "The bundle is damaged or was edited: its checksum does not match its content."
        )
    try:
        return msgspec.convert(fields, Bundle)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The bundle is damaged: {error}.") from None


def _compute_checksum(fields: dict[str, Any]) -> str:
    """It ignores whitespace, key order and the spelling of numbers, which tools may change."""
    content = {name: value for name, value in fields.items() if name != "checksum"}
    normalized = json.loads(json.dumps(content), parse_int=float)
    return f"sha256:{hashlib.sha256(json.dumps(normalized, sort_keys=True).encode()).hexdigest()}"

"""A demonstration: an input and its output, as a prompt shows them."""

from typing import Literal

import msgspec

# The chat template's markup for one user turn and one assistant turn.
_TURN_OVERHEAD_BYTES = 30


class Demonstration(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    input: str = msgspec.field(name="input")
    output: str = msgspec.field(name="output")
    source: Literal["writer", "operator", "example", "rewritten"] = msgspec.field(
        name="source", default="writer"
    )
    example_id: int | None = msgspec.field(name="example_id", default=None)
    """The shareable example that it quotes or was rewritten from."""

    def detach(self) -> "Demonstration":
        return msgspec.structs.replace(self, example_id=None)

    @property
    def byte_count(self) -> int:
        return len(self.input.encode()) + len(self.output.encode()) + _TURN_OVERHEAD_BYTES

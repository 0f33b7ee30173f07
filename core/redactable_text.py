"""Messages that keep untrusted text apart from our own, so that erasure can remove it."""

from dataclasses import dataclass

import msgspec

_REDACTED = "…"


class UntrustedText(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Text that may quote an end user, such as a backend's error message or a label."""

    text: str = msgspec.field(name="untrusted")


TextPart = str | UntrustedText


@dataclass(frozen=True, init=False)
class RedactableText:
    """A concatenation of trusted strings and `UntrustedText`."""

    parts: tuple[TextPart, ...]

    def __init__(self, *parts: "TextPart | RedactableText") -> None:
        flattened: list[TextPart] = []
        for part in parts:
            flattened += part.parts if isinstance(part, RedactableText) else [part]
        object.__setattr__(self, "parts", tuple(flattened))

    def __str__(self) -> str:
        return "".join(part if isinstance(part, str) else part.text for part in self.parts)

    def redact(self) -> "RedactableText":
        """Return a copy in which an ellipsis replaces each untrusted part."""
        return RedactableText(
            *(part if isinstance(part, str) else _REDACTED for part in self.parts)
        )

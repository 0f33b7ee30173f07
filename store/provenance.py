"""Records which users' text a version's generated content was derived from."""

import msgspec

from core.prompt.request_template import RequestTemplate


class TemplateSource(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A request template that was inferred from traffic, and that a writer model has read."""

    template: RequestTemplate = msgspec.field(name="template")
    user_keys: frozenset[str] = msgspec.field(name="user_keys", default=frozenset())
    """Digests of end users whose requests had it. They outlive those requests' retention."""


class VersionProvenance(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Quoted examples are not listed here: each component names its own."""

    templates: tuple[TemplateSource, ...] = msgspec.field(name="templates", default=())
    """The version's own template, and those of versions whose generated content it reuses."""
    label_names: frozenset[str] = msgspec.field(name="label_names", default=frozenset())
    """The classes and JSON keys that the writer was given."""
    original_sizes: dict[str, int] = msgspec.field(name="original_sizes", default_factory=dict)
    """By component type, the number of demonstrations before any was removed."""


class ErasureNotice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Tells a running run which rows were erased since its worker last looked."""

    example_ids: frozenset[int] = msgspec.field(name="example_ids", default=frozenset())
    completion_ids: frozenset[str] = msgspec.field(name="completion_ids", default=frozenset())
    messages_digests: frozenset[str] = msgspec.field(name="messages_digests", default=frozenset())

    def merge(self, other: "ErasureNotice") -> "ErasureNotice":
        return ErasureNotice(
            self.example_ids | other.example_ids,
            self.completion_ids | other.completion_ids,
            self.messages_digests | other.messages_digests,
        )

"""Delimits untrusted text in the optimizer's own prompts."""

from collections.abc import Iterable


def format_sections(sections: Iterable[tuple[str, str]]) -> str:
    """Return each `(tag, text)` pair as a line, in which `text` cannot close a tag."""
    return "\n".join(f"<{tag}>{text.replace('</', '< /')}</{tag}>" for tag, text in sections)

"""Text patterns: literal parts separated by placeholders."""

# Literal strings in order. Between each adjacent pair is a placeholder that matches any text,
# so a pattern with one literal has no placeholder.
Pattern = tuple[str, ...]

ANY_TEXT: Pattern = ("", "")


def extract_placeholders(pattern: Pattern, text: str) -> list[str] | None:
    """Return the value of each placeholder in `text`, or None if `text` does not match."""
    if len(pattern) == 1:
        return [] if text == pattern[0] else None
    prefix, *inner_literals, suffix = pattern
    start, end = len(prefix), len(text) - len(suffix)
    if start > end or not text.startswith(prefix) or not text.endswith(suffix):
        return None
    values = []
    for literal in inner_literals:
        literal_index = text.find(literal, start, end)
        if literal_index < 0:
            return None
        values.append(text[start:literal_index])
        start = literal_index + len(literal)
    return [*values, text[start:end]]


def matches_pattern(pattern: Pattern, text: str) -> bool:
    return extract_placeholders(pattern, text) is not None

"""Formats a count with its noun."""


def format_count(count: float, noun: str) -> str:
    """Return a text such as "1 label" or "2,000 labels". `noun` must have a plural in -s."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"

"""Limits the length of the text that tokenizers and regular expressions process."""

MAX_END_CHARACTERS = 8000


def clip_middle(text: str, separator: str = " ", end_length: int = MAX_END_CHARACTERS) -> str:
    """Return `text` with all but `end_length` characters at each end replaced by `separator`."""
    if len(text) <= 2 * end_length:
        return text
    return text[:end_length] + separator + text[-end_length:]

"""Text normalization and hashing, for equality comparisons."""

import hashlib
import re
import unicodedata

# NFKC holds the GIL, can expand text 18 times, and is quadratic in a run of combining marks.
_MAX_CHUNK_LENGTH = 2048
# ASCII needs no NFKC, so only the list of its words limits the length of one call.
_MAX_ASCII_LENGTH = 256 * 1024
# A chunk ends before whitespace if it can, because no character composes with whitespace.
_CHUNK = re.compile(rf".{{1,{_MAX_CHUNK_LENGTH}}}(?=\s|\Z)|.{{1,{_MAX_CHUNK_LENGTH}}}", re.DOTALL)


def normalize_text(text: str) -> str:
    """Apply Unicode NFKC normalization, fold case and collapse whitespace."""
    if len(text) <= _MAX_CHUNK_LENGTH:
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if len(text) <= _MAX_ASCII_LENGTH and text.isascii():
        return " ".join(text.lower().split())
    segments: list[str] = []
    follows_whitespace = False
    for match in _CHUNK.finditer(text):
        chunk = unicodedata.normalize("NFKC", match[0]).casefold()
        if words := chunk.split():
            has_separator = segments and (follows_whitespace or chunk[0].isspace())
            segments.append((" " if has_separator else "") + " ".join(words))
        follows_whitespace = chunk[-1].isspace()
    return "".join(segments)


def compute_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def compute_fingerprint(text: str) -> str:
    """Return a hash of `text` that ignores case and whitespace differences.

    Fingerprints are stored in the database, so the algorithm must not change.
    """
    return compute_digest(normalize_text(text).encode())

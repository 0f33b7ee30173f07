"""Finds whole words in a long text without tokenizing all of it."""

from functools import cached_property

from core.text.normalization import normalize_text
from core.text.tokenization import pad_tokens

_MIN_WINDOWED_CHARACTERS = 4000
_MAX_WINDOWS = 50
_WINDOW_MARGIN_CHARACTERS = 100


class SearchableText:
    """For `tokens` from `pad_tokens`, `tokens in self` means `tokens in pad_tokens(text)`."""

    def __init__(self, text: str) -> None:
        self._text = normalize_text(text) if len(text) >= _MIN_WINDOWED_CHARACTERS else text

    @cached_property
    def _tokens(self) -> str:
        return pad_tokens(self._text)

    def __contains__(self, tokens: str) -> bool:
        text, word = self._text, max(tokens.split(), key=len, default="")
        if len(text) < _MIN_WINDOWED_CHARACTERS or text.count(word) > _MAX_WINDOWS:
            return tokens in self._tokens
        margin, start = len(tokens) + _WINDOW_MARGIN_CHARACTERS, -1
        while (start := text.find(word, start + 1)) >= 0:
            if tokens in pad_tokens(text[max(start - margin, 0) : start + margin]):
                return True
        return False

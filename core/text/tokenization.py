"""Word tokenization for any Unicode script."""

import re

import regex

from core.text.normalization import normalize_text

# In scripts written without spaces, each character with its combining marks is one token.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD_PATTERN = (
    rf"[[{UNSPACED_SCRIPTS}]&&\w]\p{{M}}*|"
    rf"[[\p{{L}}\p{{N}}]--[{UNSPACED_SCRIPTS}]][[\w]--[_{UNSPACED_SCRIPTS}]]*"
)
_WORD = regex.compile(_WORD_PATTERN, regex.V1)
_WORD_OR_PUNCTUATION = regex.compile(rf"{_WORD_PATTERN}|\S", regex.V1)
_ASCII_WORD_OR_PUNCTUATION = re.compile(r"[a-z0-9]+|\S")
_UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED_SCRIPTS}]")
_ASCII_SEPARATORS_TO_SPACE = {code: " " for code in range(128) if not chr(code).isalnum()}


def split_words(text: str) -> list[str]:
    if text.isascii():
        # The same result, many times faster.
        return text.lower().translate(_ASCII_SEPARATORS_TO_SPACE).split()
    return _WORD.findall(normalize_text(text))


def pad_tokens(text: str) -> str:
    """Join and surround the words of `text` with spaces, so that `in` matches whole words only."""
    return f" {' '.join(split_words(text) or [text])} "


def split_words_and_punctuation(text: str) -> list[str]:
    pattern = _ASCII_WORD_OR_PUNCTUATION if text.isascii() else _WORD_OR_PUNCTUATION
    return pattern.findall(normalize_text(text))


def count_words(text: str) -> float:
    """Estimate the word count: `top_up_failed` is one word, as are three Chinese characters."""
    return (
        len(_UNSPACED_CHARACTER.sub(" ", text).split()) + len(_UNSPACED_CHARACTER.findall(text)) / 3
    )

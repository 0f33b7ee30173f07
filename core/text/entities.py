"""Extraction of the names, numbers and words that a model may copy from a demonstration."""

import regex

from core.text.tokenization import UNSPACED_SCRIPTS

_SIMPLE_TOKEN = regex.compile(rf"[\w--[{UNSPACED_SCRIPTS}]]+", regex.V1)
_COMPOUND_TOKEN = regex.compile(
    rf"{_SIMPLE_TOKEN.pattern}(?:[-.,:/@]{_SIMPLE_TOKEN.pattern})*", regex.V1
)
# Matches within a token that has two digits, a digit next to a letter, or an @.
_NUMBER = regex.compile(r"\d\D?\d|\p{L}\d|\d\p{L}|@")
# A capitalized word of at least three letters that does not start a sentence.
_PROPER_NOUN = regex.compile(r"\b(?=\p{Lu})(?<![.!?\n]\W*|^\W*)\p{Lu}\p{L}{2,}\b")
# Korean attaches particles to names, so it is split like the scripts without spaces.
_BIGRAM_CHARACTER = rf"[[{UNSPACED_SCRIPTS}\p{{Hangul}}]&&\w]"
_WORD_CHARACTER = rf"[\w--{_BIGRAM_CHARACTER}]"
_TERM = regex.compile(rf"({_WORD_CHARACTER}{{3,}})|(?=({_BIGRAM_CHARACTER}{{2}})).", regex.V1)
_match_word_character = regex.compile(_WORD_CHARACTER, regex.V1).match


def extract_tokens(*texts: str) -> set[str]:
    """Return the case-folded tokens and their parts, so that "12" is found in "12:30"."""
    text = " ".join(texts).casefold()
    return {*_COMPOUND_TOKEN.findall(text), *_SIMPLE_TOKEN.findall(text)}


def extract_numbers(*texts: str) -> set[str]:
    """Return the case-folded tokens that are numbers, alphanumeric codes or email addresses."""
    tokens = (token for text in texts for token in _COMPOUND_TOKEN.findall(text))
    return {token.casefold() for token in tokens if _NUMBER.search(token)}


def extract_entities(*texts: str) -> set[str]:
    """Return the capitalized names and the numbers, case-folded as in `extract_tokens`."""
    names = {name.casefold() for text in texts for name in _PROPER_NOUN.findall(text)}
    return names | extract_numbers(*texts)


def split_terms(text: str) -> list[str]:
    """Return the case-folded words of three or more characters, in order.

    In scripts without spaces, each pair of adjacent characters counts as a word.
    """
    return [word or bigram for word, bigram in _TERM.findall(text.casefold())]


def contains_term(text: str, term: str, *, as_prefix: bool = False) -> bool:
    """Return whether `term` is a whole word of `text`, or with `as_prefix` starts a word."""
    if not _match_word_character(term):
        return term in text
    start = -1
    while (start := text.find(term, start + 1)) >= 0:
        is_word_start = start == 0 or not _match_word_character(text, start - 1)
        if is_word_start and (as_prefix or not _match_word_character(text, start + len(term))):
            return True
    return False

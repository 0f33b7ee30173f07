"""Heuristic detection of personal data in a short text, such as a label or a JSON key.

A false positive costs the operator one setting, and a false negative can leak, so the patterns are
broad.
"""

import unicodedata
from functools import cache
from importlib.resources import files
from itertools import pairwise

import regex

_MIN_IDENTIFIER_DIGITS = 4
_MAX_ACRONYM_CHARACTERS = 4

_NUMERIC_RANGE_OR_SCORE = regex.compile(r"\d{1,3} ?[-\u2013] ?\d{1,3}|-?\d\.\d{1,3}")
_CONTACT_OR_IDENTIFIER = regex.compile(
    r"""
    @\w | \b[(\[]?at[)\]]?\ .*\ [(\[]?dot\b                       # email address or handle
    | :// | \bwww\. | \bu/\w | /(?:home|users)/                   # URL, profile or home directory
    | \w\.(?:com|org|net|edu|gov|io|co|me|eu|uk|de|fr|nl|ru|cn|jp|br|example)(?![\w.])
    | \w\.[a-z]{2,}/\w
    | \#\ ?\d{2} | [*•x]{3}\W?\d                                  # reference or masked number
    | \b(?:order|account|acct|customer|invoice|patient|member|user|room|flat|apt)\W?_?\d{2}
    | (?<![a-z\d])(?=(?:[a-z]*\d+[a-z]){2})[a-z\d]{6}             # random code
    | \b[a-z]{1,2}\d[a-z\d]?\ \d[a-z]{2}\b | \b[a-z]\d[a-z]\ \d[a-z]\d\b  # postcode
    """,
    regex.IGNORECASE | regex.VERBOSE,
)
_STREET = regex.compile(
    r"\b(?:street|st|road|rd|avenue|ave?|lane|ln|drive|dr|boulevard|blvd|way|court|close|place|"
    r"square|terrace|box|rue|chemin|calle|avenida|plaza|via|viale|piazza|rua|ul|ulica|улица|ул)\b|"
    r"(?:strasse|straße|str|weg|platz|gasse|allee|straat|laan|gatan|vej)\b|[路街号丁]",
    regex.IGNORECASE,
)
_NAME_WITH_TITLE_OR_INITIAL = regex.compile(
    r"\b(?:Mrs?|Ms|Miss|Dr|Prof|Herr|Frau|Mme|Sra?|Señora?)(?:\. ?| )\p{Lu}\p{Ll}"
    r"|^(?:\p{Lu}\. ?){1,2}\p{Lu}\p{Ll}+$|^\p{Lu}\p{Ll}+ \p{Lu}\.$"
)
# The most frequent family names that rarely start a common word, and forms of address.
_EAST_ASIAN_NAME = regex.compile(
    r"^[王李张張刘劉陈陳杨楊赵趙吴吳孙孫徐朱郭郑鄭冯邓曹彭萧蔡潘蒋袁杜魏吕韩沈姚卢]\p{Han}{1,2}$"
    r"|佐藤|鈴木|高橋|田中|伊藤|渡辺|山本|中村|小林|加藤|吉田|山田|\w(?:さん|先生|女士)$"
    r"|^[김박]\p{Hangul}{2}$"
)
# It also splits `camelCase` and `snake_case`.
_WORD = regex.compile(r"\p{Lu}+(?!\p{Ll})|\p{Lu}?\p{Ll}+")


def resembles_personal_data(text: str) -> bool:
    """Return whether `text` seems to contain a contact, an identifier, an address or a name."""
    text = unicodedata.normalize("NFKC", text).strip()
    if _NUMERIC_RANGE_OR_SCORE.fullmatch(text):
        return False
    digit_count = sum(map(str.isdigit, text))
    return bool(
        digit_count >= _MIN_IDENTIFIER_DIGITS
        or (digit_count and _STREET.search(text))
        or _CONTACT_OR_IDENTIFIER.search(text)
        or _NAME_WITH_TITLE_OR_INITIAL.search(text)
        or _EAST_ASIAN_NAME.search(text)
        or _contains_listed_name(text)
    )


def _contains_listed_name(text: str) -> bool:
    names = _load_names()
    words = _WORD.findall(regex.sub(r"\p{M}", "", unicodedata.normalize("NFKD", text)))
    words = [word for word in words if not word.isupper() or len(word) > _MAX_ACRONYM_CHARACTERS]
    return any(
        word.casefold() in names["given"] or (word.istitle() and word.casefold() in names["family"])
        for word in words
    ) or any(_is_full_name(first, last) for first, last in pairwise(words))


def _is_full_name(first: str, last: str) -> bool:
    """Return whether two words form a name, although each alone may be a common word."""
    names = _load_names()
    if first.casefold() in names["foreign_word_given"] and last.istitle():
        return True
    return any(
        first.casefold() in names[section] for section in ("foreign_word_given", "ambiguous_given")
    ) and any(last.casefold() in names[section] for section in ("family", "ambiguous_family"))


@cache
def _load_names() -> dict[str, frozenset[str]]:
    """Return the names in each section of `personal_names.txt`."""
    text = files(__package__).joinpath("personal_names.txt").read_text(encoding="utf-8")
    sections = regex.findall(r"(?m)^\[(\w+)\]$([^\[]*)", text)
    return {section: frozenset(names.split()) for section, names in sections}

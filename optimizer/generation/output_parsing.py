"""Extraction of inputs, examples and instructions from the generator model's responses."""

import re

import msgspec

from core.protocol.json_codec import DECODE_ERRORS
from core.text.tokenization import count_words, split_words
from optimizer.generation.prompts import WORKED_EXAMPLES

_CODE_FENCE = re.compile(r"```\w*\n((?:(?!```).)*)```", re.DOTALL)
_PREAMBLE = re.compile(
    r"\A(?:(?:sure|certainly|okay|of course)[!,.] *)?here(?: is|'s| are)[^\n:]*"
    r"(?:input|example|instruction)[^\n:]*:\s*",
    re.IGNORECASE,
)
_ITEM_PREFIX = re.compile(
    r"\A(?:[-*] +|\d+[.)] +)?(?:\**(?:input|example)(?: \d+)?\**:\**\s*)?", re.I
)
_TRAILING_SECTION = re.compile(
    r"\n\W*(?:answer|output|label|task|topic|explanation)\W*:.*", re.I | re.S
)
_QUOTED_TEXT = re.compile(r"\A[\"“]([^\"“”]*)[\"”]\Z")
_META_COMMENTARY = re.compile(
    r"\A(?:task|topic|answer):|\bthe (?:input|answer|task|label) (?:is|should|would|for)\b"
    r"|write the input|a message that gives",
    re.IGNORECASE,
)
_REFUSAL = re.compile(r"\bas an ai\b|\bi (?:cannot|can't) (?:help|assist|write)\b", re.IGNORECASE)
_OUTPUT_HEADING = re.compile(r"\n[ *]*output[ *]*:[ *]*", re.IGNORECASE)
_NEXT_EXAMPLE = re.compile(r"\n\W*(?:input:|task:|write a similar).*", re.I | re.S)
_MIN_INSTRUCTION_WORDS = 4
_MIN_COPIED_WORDS = 6


class _JsonWrappedInput(msgspec.Struct):
    input: str


def parse_input(response: str, instruction: str, label: str | None = None) -> str | None:
    """Return the generated input in `response`, or None if it is unusable.

    It is unusable if it is empty, a refusal or a comment on the prompt, if it echoes `label`, or if
    it copies from `instruction` or from one of the `WORKED_EXAMPLES`.
    """
    text = _PREAMBLE.sub("", response.strip())
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced[1].strip()
    try:
        text = msgspec.json.decode(text, type=_JsonWrappedInput).input
    except DECODE_ERRORS:
        text = _TRAILING_SECTION.sub("", _ITEM_PREFIX.sub("", text))
    text = _QUOTED_TEXT.sub(r"\1", text.strip()).strip()
    is_malformed = (
        not split_words(text)
        or _META_COMMENTARY.search(text)
        or _REFUSAL.search(text)
        or (label is not None and _echoes_label(text, label))
        or any(
            _copies_from(text, source)
            for source in (instruction, *(example.input for example in WORKED_EXAMPLES))
        )
    )
    return None if is_malformed else text


def parse_example(response: str, instruction: str) -> tuple[str, str] | None:
    """Return the first `(input, output)` pair in `response`, or None if it is unusable."""
    input_section, *output_sections = _OUTPUT_HEADING.split(response, maxsplit=1)
    input_ = parse_input(input_section, instruction)
    output = _NEXT_EXAMPLE.sub("", "".join(output_sections)).strip()
    return (input_, output) if input_ and output else None


def parse_instruction(response: str) -> str | None:
    """Return the instruction in `response`, or None if it is too short or a refusal."""
    text = re.sub(r"\A\W*instruction\W*:\s*", "", _PREAMBLE.sub("", response.strip()), flags=re.I)
    text = _QUOTED_TEXT.sub(r"\1", text)
    is_valid = len(split_words(text)) >= _MIN_INSTRUCTION_WORDS and not _REFUSAL.search(text)
    return text if is_valid else None


def normalize_tokens(text: str) -> str:
    """Return a form of `text` that ignores case, whitespace and punctuation."""
    return " ".join(split_words(text))


def _echoes_label(text: str, label: str) -> bool:
    """Return whether `text` is `label`, or has it as a heading.

    Such a demonstration teaches a model to copy instead of to classify.
    """
    heading = re.split(r"[:,\n]| - ", text)[0]
    label_key, text_key, heading_key = (
        "".join(split_words(part)) for part in (label, text, heading)
    )
    # A real input does not start with an identifier such as `report_lost`.
    return label_key in (text_key, heading_key) or ("_" in label and text.startswith(label))


def _copies_from(text: str, source: str) -> bool:
    """Return whether `text` and `source` share an n-gram of `_MIN_COPIED_WORDS` words."""
    tokens, padded_source = split_words(text), f" {normalize_tokens(source)} "
    # In scripts without spaces a token is one character, so a word is several tokens.
    tokens_per_word = max(len(tokens) / (count_words(text) or 1), 1)
    ngram_size = round(_MIN_COPIED_WORDS * tokens_per_word)
    ngrams = (tokens[start : start + ngram_size] for start in range(len(tokens) - ngram_size + 1))
    return any(f" {' '.join(ngram)} " in padded_source for ngram in ngrams)

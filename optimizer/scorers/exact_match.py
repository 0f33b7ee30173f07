"""The exact-match scorer: 1 if the whole canonicalized output equals a reference, else 0."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from operator import eq
from statistics import fmean

import msgspec

from core.protocol.json_codec import DECODE_ERRORS
from core.text.normalization import normalize_text
from optimizer.scorers.base import ScorerInput


def _parse_number(literal: str) -> int | float:
    value = float(literal)
    return int(value) if value.is_integer() else value


_decode_json = msgspec.json.Decoder(float_hook=_parse_number).decode


def score_exact_match(scorer_input: ScorerInput) -> float:
    return float(
        canonicalize_output(scorer_input.output)
        in map(canonicalize_output, scorer_input.references)
    )


def compute_macro_f1(scorer_inputs: Sequence[ScorerInput]) -> dict[str, float]:
    """Return the macro-averaged F1 over the classes that occur in the references.

    An output that is none of those classes is a false negative, not an additional class.
    """
    labels = [canonicalize_output(scorer_input.references[0]) for scorer_input in scorer_inputs]
    predictions = [
        label if score_exact_match(scorer_input) else canonicalize_output(scorer_input.output)
        for scorer_input, label in zip(scorer_inputs, labels, strict=True)
    ]
    label_counts, prediction_counts = Counter(labels), Counter(predictions)
    true_positives = Counter(compress(labels, map(eq, labels, predictions)))
    scores = (
        2 * true_positives[label] / (count + prediction_counts[label])
        for label, count in label_counts.items()
    )
    return {"macro_f1": fmean(scores)}


def canonicalize_output(text: str) -> str:
    """Normalize case and whitespace and, in JSON, key order and integral floats (1.0 to 1)."""
    if text.lstrip().startswith(("{", "[")):
        try:
            text = msgspec.json.encode(_decode_json(text), order="sorted").decode()
        except DECODE_ERRORS:
            return normalize_text(text)
    return normalize_text(text)

"""Recognizes the marks with which a file says that a row must not be learned from."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from proxy.uploads.column_detection import MODEL_OUTPUT_NAMES, find_expected_key, normalize_name

_NEGATIVE = {"false", "no", "n", "0", "0.0", "-1", "-1.0", "❌", "✗", "✘"}
_POSITIVE = {"true", "yes", "y", "1", "1.0", "x", "✅", "✓", "✔"}
_DISAPPROVING = {
    *("reject", "rejected", "ignore", "ignored", "discarded", "archived", "deleted", "skipped"),
    *("invalid", "excluded"),
}
_WRONG = {
    *("bad", "wrong", "incorrect", "fail", "failed", "down", "thumbsdown", "thumbs_down"),
    *("thumbs down", "dislike", "negative", "error", "👎"),
}
# These say whether the row is to be used at all.
_USE_NAMES = (
    *("weight", "sampleweight", "train", "training", "trainable", "use", "keep"),
    *("include", "valid", "accepted", "approved", "labelcorrect", "usefortraining"),
)
_SKIP_NAMES = (
    *("skip", "skipped", "exclude", "excluded", "ignore", "ignored", "rejected", "deleted"),
    *("discard", "discarded", "bad", "invalid", "masked", "archived", "wascancelled", "donottrain"),
    *("wrong", "incorrect", "mislabeled", "mislabelled", "labelerror", "donotuse"),
)
_STATUS_NAMES = ("status", "reviewstatus", "annotationstatus", "answer")
# These grade a model's output. Beside a ground-truth column they do not describe the label.
_GRADE_NAMES = (
    *("correct", "pass", "passed", "success", "score", "reward", "rating", "feedback", "thumbs"),
    *("thumbsup", "vote", "helpful", "good", "quality", "grade", "userfeedback", "label"),
    *("correctness", "accuracy", "accurate"),
)
# These have other uses too, so only a word such as "incorrect" makes one a grade.
_OUTCOME_NAMES = ("verdict", "result", "outcome", "evaluation", "judgment", "judgement", "review")
_FAILED = {"wrong", "incorrect", "fail", "failed", "bad", "❌", "👎"}
PREDICTION_NAMES = ("prediction", "predicted", "pred", "predictedlabel", "modeloutput")
# An object under one of these keys holds marks of its row.
_CONTAINER_NAMES = ("metadata", "meta", "feedback", "scores", "gradingresult", "review")
_MARK_NAMES = {*_USE_NAMES, *_SKIP_NAMES, *_STATUS_NAMES, *_GRADE_NAMES, *_OUTCOME_NAMES, "loss"}


@lru_cache(1024)
def get_mark_name(key: str) -> str | None:
    """Return the normalized name of the column `key`, if it can hold a mark."""
    name = normalize_name(key)
    name = name if name in _MARK_NAMES else name.removeprefix("is")
    return name if name in _MARK_NAMES else None


def find_rejection_mark(row: Mapping[str, Any], output_key: str) -> str | None:
    """Return the key that marks `row` as bad. `output_key` holds its output."""
    for key, value in row.items():
        if (
            isinstance(value, dict)
            and key != output_key
            and normalize_name(key) in _CONTAINER_NAMES
        ):
            scalars = {name: child for name, child in value.items() if not isinstance(child, dict)}
            if mark := find_rejection_mark(scalars, output_key):
                return f"{key}.{mark}"
        name = get_mark_name(key)
        if name is None or key == output_key or not isinstance(value, str | int | float):
            continue
        text = str(value)[:20].strip().lower()
        is_graded = normalize_name(output_key) in MODEL_OUTPUT_NAMES
        if name in _OUTCOME_NAMES:
            is_rejected = is_graded and text in _FAILED
        elif name == "loss":
            # A number is a training loss, and no mask.
            is_rejected = text == "false"
        elif name in _GRADE_NAMES:
            is_graded = is_graded or (name == "correct" and _is_only_label(row, output_key))
            # A `label` is a grade only as the boolean of preference data.
            negative_values = {"false"} if name == "label" else _NEGATIVE | _WRONG
            is_rejected = is_graded and text in negative_values
        elif name in _SKIP_NAMES:
            # Beside `chosen`, `rejected` is the other output, which may be "yes".
            is_rejected = text in _POSITIVE and not normalize_name(output_key).startswith("chosen")
        else:
            is_rejected = text in _DISAPPROVING or (name in _USE_NAMES and text in _NEGATIVE)
        if is_rejected:
            return key
    return None


def _is_only_label(row: Mapping[str, Any], output_key: str) -> bool:
    """Return whether `row` has no model output that a grade could describe instead."""
    names = {normalize_name(key) for key in row if key != output_key}
    return not find_expected_key((output_key,)) and names.isdisjoint(
        (*MODEL_OUTPUT_NAMES, *PREDICTION_NAMES)
    )

"""Fits the models whose output is a class, or a set of classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import fmean

import numpy as np

from core.prediction.classes import ClassModel, ClassSetModel
from core.prediction.features import EncodedText, encode_text
from optimizer.dataset.label_space import MIN_COVERAGE
from optimizer.prediction.term_weighting import fit_term_weighted_classifier
from optimizer.prediction.training import FitOptions, TrainingRow
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.list_format import infer_class_set_format

_MAX_CLASSES = 1000
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[_\-/.]+")


def fit_class_model(
    rows: Sequence[TrainingRow], options: FitOptions, public_classes: Sequence[str]
) -> ClassModel | None:
    """Fit a model of `public_classes`. Each name is one more example of its class."""
    names = public_classes[:_MAX_CLASSES]
    if len(names) < 2:
        return None
    indices_by_name = {canonicalize_output(name): index for index, name in enumerate(names)}
    indices = [indices_by_name.get(canonicalize_output(row.label), len(names)) for row in rows]
    classes = (*names, None) if len(names) in indices else tuple(names)
    targets = np.eye(len(classes), dtype=np.bool_)[[*indices, *range(len(names))]]
    texts = [*(row.text for row in rows), *_encode_names(names, options)]
    return ClassModel(
        classes, fit_term_weighted_classifier(texts, targets, name_row_count=len(names))
    )


def fit_class_set_model(
    rows: Sequence[TrainingRow], options: FitOptions, is_public: Callable[[str], bool]
) -> ClassSetModel | None:
    if (label_format := infer_class_set_format([row.label for row in rows])) is None:
        return None
    members_by_text = {
        row.text: members
        for row in rows
        if (members := label_format.split_label(row.label)) is not None
    }
    sets = list(members_by_text.values())
    counts = Counter(member for members in sets for member in members)
    names = [name for name, _ in counts.most_common(_MAX_CLASSES) if is_public(name)]
    if len(names) < 2 or sum(map(counts.__getitem__, names)) < MIN_COVERAGE * counts.total():
        return None
    names = _sort_as_listed(names, sets)
    targets = np.array([[name in members for name in names] for members in sets])
    classifier = fit_term_weighted_classifier(
        [*members_by_text, *_encode_names(names, options)],
        np.vstack([targets, np.eye(len(names), dtype=np.bool_)]),
        is_multilabel=True,
        name_row_count=len(names),
    )
    separator, is_json_array = label_format.separator, label_format.is_json_array
    return ClassSetModel(tuple(names), classifier, separator, is_json_array, not all(sets))


def _sort_as_listed(names: Sequence[str], sets: Sequence[Sequence[str]]) -> list[str]:
    """Sort alphabetically if the labels do, and otherwise by mean relative position."""
    if all(list(members) == sorted(members) for members in sets):
        return sorted(names)
    positions: defaultdict[str, list[float]] = defaultdict(list)
    for members in sets:
        for index, member in enumerate(members if len(members) > 1 else ()):
            positions[member].append(index / (len(members) - 1))
    return sorted(names, key=lambda name: fmean(positions[name] or [0.5]))


def _encode_names(names: Sequence[str], options: FitOptions) -> list[EncodedText]:
    return [_encode_name(name, options) for name in names]


@lru_cache(_MAX_CLASSES)
def _encode_name(name: str, options: FitOptions) -> EncodedText:
    return encode_text(options.embedding_model, _WORD_BOUNDARY.sub(" ", name), with_tokens=False)

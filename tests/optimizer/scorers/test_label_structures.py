"""Only the parts of a label that the application reads are scored, and all of them."""

import json
from random import Random

import pytest

from tests.optimizer.scorers.test_scorer_selection import (
    TAGS,
    WORDS,
    infer_scorer,
    make_sentence,
    score_output,
)
from tests.support.fake_backend import TEAMS


@pytest.mark.parametrize(
    ("scorer", "template"),
    [
        ("json-fields", '{{"reasoning": "{reason}", "team": "{team}"}}'),
        ("json-fields", '{reason}\n```json\n{{"team": "{team}"}}\n```'),
        ("sql", "{reason}\n```sql\nSELECT a FROM {team} WHERE b > 3\n```"),
        ("code", "{reason}\n```python\nreturn_to({team})\n```\n{reason}"),
        ("verdict", "{reason}\n```python\nf('{reason}')\n```\nVerdict: {team}"),
        ("verdict", "{reason}\nCategory: {team}\nConfidence: 0.{seed}"),
        ("verdict", "## Analysis\n{reason}\n\n## Team\n{team}\n\n## Notes\n{reason}"),
        ("verdict", "{reason} The correct option is ({team})."),
        ("verdict", "{reason} 客户很着急。答案\uff1a{team}。"),
    ],
)
def test_rationale_is_not_scored(scorer, template):
    def make_label(seed, team):
        return template.format(reason=make_sentence(seed), seed=seed, team=team)

    selection, score = infer_scorer([make_label(n, TEAMS[n % 3]) for n in range(30)])
    assert selection.scorer == scorer
    assert score(make_label(0, "billing"), make_label(99, "billing")) == 1
    assert score(make_label(0, "billing"), make_label(0, "returns")) < 0.5


@pytest.mark.parametrize(
    ("make_label", "wrong_output"),
    [
        (lambda n: json.dumps({"box": [n, n + 5, n + 9]}), '{"box": [9, 0, 5]}'),
        (lambda n: f"Vendor: {WORDS[n % 20]} {n}\nTotal: {n}.50", "Vendor: other\nTotal: 0.50"),
        (
            lambda n: f"{make_sentence(n)}\nLabel: {TEAMS[n % 3]}\nPriority: {WORDS[n % 2]}",
            f"Label: {TEAMS[0]}\nPriority: {WORDS[1]}",
        ),
        (lambda n: f"{make_sentence(n)}\nAnswer: x = {n}, y = 7{n}", "Answer: x = 9, y = 70"),
        (lambda n: f"{make_sentence(n)}\nAnswer: {n}", "Answer: 0 or 1"),
        (lambda n: f"Answer: {'ABCD'[n % 4]}) about {n} mg", "Answer: B) about 0 mg"),
        (lambda n: f"She has 3 boxes. So she has 3 * {n} = {3 * n} pens.", "She has 3 pens."),
        (lambda n: f"€{n}.50", "£0.50"),
        (lambda n: f"{n % 12 + 1}:{n:02} PM", "1:00 AM"),
        (lambda n: f"2024-01-{n + 1:02} 10:30", "2024-01-01 11:30"),
        (lambda n: f"March {n + 1}, {1990 + n}", "April 1, 1990"),
        (lambda n: f"10.0.{n}.1", "10.0.0.9"),
        (lambda n: f"0{1000 + n}", "1000"),
    ],
)
def test_every_part_of_a_value_counts(make_label, wrong_output):
    _, score = infer_scorer(list(map(make_label, range(30))))
    assert score(make_label(0), make_label(0)) == 1
    assert score(make_label(0), wrong_output) <= 0.5


@pytest.mark.parametrize(
    ("prefix", "separator"), [("", ", "), ("", " "), ("", " / "), ("It has a cause.\nTags: ", ", ")]
)
def test_tag_order_is_ignored(prefix, separator):
    labels = [prefix + separator.join(Random(n).sample(TAGS, 1 + n % 3)) for n in range(40)]
    _, score = infer_scorer(labels, "Tag it in order to route it. List the tags in any order.")
    label = prefix + separator.join(["billing", "returns"])
    assert score(label, prefix + separator.join(["returns", "billing"])) == 1
    assert score(label, prefix + "billing") == pytest.approx(2 / 3)


def test_annotation_and_stock_phrase_are_no_verdicts():
    code = [f"class A{n}:\n    label: {TEAMS[n % 3]}\n    size = f({n})" for n in range(30)]
    assert infer_scorer(code)[0].scorer == "code"
    phrases = "happy to help", "here for you"
    replies = [f"{make_sentence(n, 30)} Our team is {phrases[n % 2]}." for n in range(30)]
    assert infer_scorer(replies)[0].scorer == "rouge"


@pytest.mark.parametrize("separator", [" ", "/"])
def test_classes_of_two_words_are_not_sets(separator):
    labels = [f"{TAGS[n % 4]}{separator}{TEAMS[n % 3]}_team" for n in range(60)]
    assert infer_scorer(labels)[0].scorer == "exact"


@pytest.mark.parametrize(
    ("scorer", "label", "output", "is_equal"),
    [
        ("sql", 'SELECT a FROM t WHERE b = "Bob"', "SELECT a FROM t WHERE b = 'Bob'", True),
        ("sql", 'SELECT a FROM t WHERE b = "Bob"', 'SELECT a FROM t WHERE b = "bob"', False),
        ("sql", "SELECT a FROM t JOIN u ON b = c", "SELECT a FROM t INNER JOIN u ON b = c", True),
        ("code", "if (a) { f(); }", "if (a) {\n  // Call it.\n  f();\n}", True),
        ("final-number", "Answer: 2 or 3", "Answer: 3, 2", True),
        ("final-number", "Answer: 5 kg", "Answer: 5", True),
        ("final-number", "Answer: 5 kg", "Answer: 5 g", False),
    ],
)
def test_only_equal_values_have_the_full_score(scorer, label, output, is_equal):
    assert (score_output(scorer, label, output) == 1) is is_equal


@pytest.mark.parametrize(
    ("scorer", "unit"),
    [
        ("verdict", "result: "),
        ("final-number", "result: "),
        ("final-number", "\\boxed{"),
        ("code", "\\'"),
    ],
)
def test_long_repetition_is_scored(scorer, unit):
    assert score_output(scorer, "Answer: 1", unit * 20_000 + "\nx\ny") < 0.5

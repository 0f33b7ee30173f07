"""The inferred scorer must agree with the application: equal values score 1, and others less."""

import json
from fractions import Fraction
from itertools import combinations, permutations
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimizer.dataset.task_type import is_classification
from optimizer.scorers import SCORE_FUNCTIONS
from optimizer.scorers.base import ScorerInput, apply_label_format
from optimizer.scorers.selection import infer_label_format, select_scorer
from tests.support.fake_backend import INSTRUCTION, TEAMS

TAGS = ("billing", "returns", "shipping", "warranty", "login", "fraud", "stock")
WORDS = [
    f"{start}{end}"
    for start in ("ka", "mo", "ri", "su", "te")
    for end in ("lon", "vex", "dar", "pim")
]


def make_sentence(seed, length=10):
    return " ".join(Random(seed).choices(WORDS, k=length)).capitalize() + "."


def infer_scorer(labels, instruction=""):
    """Return the selection, and a function of a label and an output."""
    label_format = infer_label_format(labels, instruction)
    pairs = [(make_sentence(-index - 1), label) for index, label in enumerate(labels)]
    selection = select_scorer(
        pairs, is_classification(labels, instruction), instruction, label_format
    )
    function = apply_label_format(SCORE_FUNCTIONS[selection.scorer], label_format)
    return selection, lambda label, output: function(ScorerInput("", output, (label,)))


def score_output(name, label, output):
    return SCORE_FUNCTIONS[name](ScorerInput("", output, (label,)))


@pytest.mark.parametrize(
    "template",
    [
        "{reason} Answer: {team}",
        "{reason}\n**Team:** {team}",
        "Route: {team}\nReason: {reason}",
        "{reason} So the answer is {team}.",
        "<why>{reason}</why><team>{team}</team>",
        "{reason} [[{team}]]",
        "{reason} \\boxed{{{team}}}",
        "{reason}\n{team}",
        "{team}. {reason}",
        "{reason} It goes to {team} because of that. {reason}",
    ],
)
def test_verdict_decides_and_rationale_does_not(template):
    labels = [template.format(reason=make_sentence(n), team=TEAMS[n % 3]) for n in range(30)]
    selection, score = infer_scorer(labels, INSTRUCTION)
    assert selection.scorer == "verdict"
    assert score(labels[0], template.format(reason=make_sentence(0), team="returns")) == 0
    assert score(labels[0], template.format(reason=make_sentence(99), team="Billing")) == 1
    assert score(labels[0], make_sentence(0)) == 0


def test_greetings_of_free_text_are_no_verdict():
    labels = [f"{('Hello', 'Thanks')[n % 2]}. {make_sentence(n, 30)}" for n in range(30)]
    assert infer_scorer(labels, "Reply to the customer.")[0].scorer == "rouge"


def test_sql_is_compared_by_syntax_tree():
    labels = [f"SELECT name FROM users WHERE spent > {n} AND visits = 3" for n in range(10, 40)]
    selection, score = infer_scorer(labels)
    assert selection.scorer == "sql"
    assert score(labels[0], "SELECT name FROM users WHERE spent < 10 AND visits != 3") < 0.5
    assert score(labels[0], 'select u."name" from Users u where 3 = visits and u.spent>10;') == 1
    assert score(labels[0], "I cannot say.") < 0.1


def test_code_keeps_its_operators_and_indentation():
    labels = [f"def f{n}(x):\n    if x > {n}:\n        x += 1\n    return x" for n in range(30)]
    selection, score = infer_scorer(labels)
    assert selection.scorer == "code"
    assert score(labels[0], "def f0( x ):  # Add.\n  if x>0:\n    x += 1\n  return x") == 1
    assert score(labels[0], labels[0].replace(">", "<")) <= 0.5
    assert score(labels[0], labels[0].replace("    return", "        return")) <= 0.5


def test_expressions_are_compared_by_value():
    labels = [f"{make_sentence(n)} \\boxed{{3\\sqrt{{{n + 2}}}}}" for n in range(30)]
    selection, score = infer_scorer(labels)
    assert selection.scorer == "final-number"
    equal = [
        (r"3\sqrt{2}", r"\sqrt{18}"),
        (r"3\sqrt{2}", "3*sqrt(2)"),
        (r"\frac{\pi}{2}", r"\pi / 2"),
        ("x^2 + 2x + 1", "(x+1)^2"),
        ("2^{10}", "1024"),
        (r"1\frac{1}{2}", "1.5"),
    ]
    unequal = [
        (r"3\sqrt{2}", r"3\sqrt{7}"),
        (r"3\sqrt{2}", "3"),
        ("(3, 4)", "(3, 5)"),
        ("3:45", "1:15"),
        ("1 1/2", "1 3/4"),
        ("2x + 1", "2x - 1"),
    ]
    scores = [score(f"\\boxed{{{a}}}", f"So \\boxed{{{b}}}.") for a, b in equal + unequal]
    assert scores == [1] * len(equal) + [0] * len(unequal)


@pytest.mark.parametrize("separator", [", ", ";", " | ", "\n"])
@pytest.mark.parametrize("sizes", [(1, 2), (3, 4, 5, 6)])
def test_tags_are_a_set(separator, sizes):
    rows = [row for size in sizes for row in combinations(TAGS, size)]
    labels = [separator.join(row) for row in Random(0).choices(rows, k=100)]
    selection, score = infer_scorer(labels)
    assert selection.scorer == "set"
    label = separator.join(["billing", "returns"])
    assert score(label, separator.join(["Returns", "billing"])) == 1
    assert score(label, "billing") == pytest.approx(2 / 3)


@pytest.mark.parametrize("encode", [", ".join, json.dumps, lambda row: json.dumps({"order": row})])
def test_orders_of_the_same_items_must_match(encode):
    rows = Random(0).sample(list(permutations(["a1", "b2", "c3", "d4", "e5"])), 40)
    selection, score = infer_scorer(list(map(encode, rows)))
    assert selection.is_trusted
    assert score(encode(rows[0]), encode(rows[0])) == 1
    assert score(encode(rows[0]), encode(rows[0][::-1])) <= 0.2


def test_classes_with_a_comma_are_not_sets():
    labels = ["Food, drink", "Home, garden", "Toys"] * 10
    assert infer_scorer(labels)[0].scorer == "exact"


@pytest.mark.parametrize("body", ['{{"item": "kettle{}"}}', "SELECT a FROM t WHERE b = {}"])
def test_code_fence_is_accepted_only_if_labels_have_one(body):
    bare = [body.format(n) for n in range(30)]
    fenced = [f"```text\n{label}\n```" for label in bare]
    _, score = infer_scorer(bare[:10] + fenced[10:])
    assert score(bare[0], fenced[0]) == score(fenced[20], bare[20]) == 1
    assert infer_scorer(bare)[1](bare[0], fenced[0]) < 1


def test_tool_call_gets_partial_credit_for_its_arguments():
    def encode_call(name="book", **changes):
        arguments = {"city": "Oslo", "nights": 2, "breakfast": True, "note": "quiet room"}
        return json.dumps([{"name": name, "arguments": arguments | changes}])

    assert score_output("tool-call", encode_call(), encode_call(note="not noisy")) == 0.75
    assert score_output("tool-call", encode_call(), encode_call("cancel")) == 0


def test_short_answers_get_token_f1():
    selection, score = infer_scorer([f"{WORDS[n % 20]} {WORDS[n // 2]} {n}" for n in range(40)])
    assert selection.scorer == "token-f1"
    assert score("the Eiffel Tower", "Eiffel tower.") == 1
    assert score("2024-01-05", "2024-01-06") == score("vitamin A", "B") == 0


def test_task_asks_for_a_scorer_if_none_passes_its_self_test(task):
    boilerplate = make_sentence(0, 60)
    task.update_settings(instruction="Write the notice.")
    task.upload_examples(
        [{"input": f"case {n}", "output": f"{WORDS[n]} {boilerplate}"} for n in range(20)]
    )
    state = task.get_state()
    assert state["scorer"] is None
    assert "`judge`" in state["scorer_reason"]
    assert "another example's label" in task.run_to_completion()["reason"]
    assert task.update_settings(scorer="exact")["scorer"] == "exact"


def vary_case(random, text):
    return random.choice([str.upper, str.title, str])(text)


def make_list_case(random, *, is_ordered):
    items = random.sample(TAGS, random.randint(2, 6))
    written = items if is_ordered else random.sample(items, len(items))
    changed = items[::-1] if is_ordered else items[1:]
    return (
        ", ".join(items),
        ",".join(vary_case(random, item) for item in written),
        ", ".join(changed),
    )


def make_number_case(random):
    value = Fraction(random.randint(-(10**6), 10**6), random.choice([1, 2, 4, 5]))
    written = random.choice([f"{float(value):,}", f"{value}", f"**{float(value):.3f}**"])
    return (
        f"Answer: {float(value)}",
        f"Step 1.\nAnswer: {written}",
        f"Answer: {float(value) + 0.01:.2f}",
    )


def make_sql_case(random):
    low, high = random.sample(range(1000), 2)
    label = f"SELECT a FROM t WHERE b > {low} AND c <> {high}"
    return (
        label,
        f"{vary_case(random, 'select a from t')} where c!={high} and {low}<b",
        label.replace(">", ">=", 1),
    )


def make_json_case(random, *, is_tool_call):
    values = {word: random.randint(0, 99) for word in random.sample(WORDS, 3)}
    reordered = {key: float(values[key]) for key in sorted(values)}
    changed = values | {min(values): -1}
    rows = [
        [{"name": "f", "arguments": row}] if is_tool_call else row
        for row in (values, reordered, changed)
    ]
    return tuple(json.dumps(row, indent=random.choice([None, 1])) for row in rows)


def make_text_case(random, rewrite):
    words = random.sample(WORDS, 6)
    label = " ".join(words)
    return label, rewrite(label), " ".join(["other", *words[1:]])


CASE_BUILDERS = {
    "exact": lambda random: make_text_case(random, lambda text: f" {text.upper()}\n"),
    "set": lambda random: make_list_case(random, is_ordered=False),
    "ordered-list": lambda random: make_list_case(random, is_ordered=True),
    "verdict": lambda random: (
        f"{make_sentence(random.random())}\nAnswer: {(tag := random.choice(TAGS))}",
        f"{make_sentence(random.random())}\n**Answer:** {vary_case(random, tag)}.",
        f"It is not {tag}.\nAnswer: other",
    ),
    "json-fields": lambda random: make_json_case(random, is_tool_call=False),
    "tool-call": lambda random: make_json_case(random, is_tool_call=True),
    "final-number": make_number_case,
    "sql": make_sql_case,
    "code": lambda random: (
        f"y = f(x, 'a') + {(n := random.randint(1, 99))}",
        f'y=f(x,"a")+{n}',
        f"y = f(x, 'a') - {n}",
    ),
    "token-f1": lambda random: make_text_case(random, lambda text: f"The {text.title()}."),
    "rouge": lambda random: make_text_case(random, lambda text: f"{text.title()}!"),
    "chrf": lambda random: make_text_case(random, lambda text: text.replace(" ", "  ")),
    "sari": lambda random: make_text_case(random, str.upper),
}


@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
@settings(max_examples=25)
@given(seed=st.integers())
def test_equal_value_has_full_score_and_changed_value_less(name, seed):
    label, equal, changed = CASE_BUILDERS[name](Random(seed))
    # SARI also scores what is kept from the input, and what is deleted from it.
    text = f"{label.rpartition(' ')[0]} words to delete here"
    full, same, lower = (
        SCORE_FUNCTIONS[name](ScorerInput(text, output, (label,)))
        for output in (label, equal, changed)
    )
    assert lower < full == same == pytest.approx(1)

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.scorers import SCORE_FUNCTIONS
from optimizer.scorers.base import LabelFormat, ScorerInput, apply_label_format
from optimizer.scorers.exact_match import compute_macro_f1
from tests.support.fake_backend import FakeBackend, answer_from_examples
from tests.support.server import Server, Task, make_tickets


def compute_score(scorer, output, *references, input_="", cut_off=False):
    function = apply_label_format(SCORE_FUNCTIONS[scorer], LabelFormat())
    return function(ScorerInput(input_, output, references, cut_off))


def format_tool_call(name, **arguments):
    return json.dumps([{"name": name, "arguments": json.dumps(arguments)}])


@pytest.mark.parametrize(
    ("scorer", "output", "reference", "expected"),
    [
        ("exact", " Positive\n", "positive", 1),
        ("exact", "not positive", "positive", 0),
        ("json-fields", '{"b": 2.0, "a": "X", "c": null}', '{"a": "x", "b": 2}', 1),
        ("json-fields", '{"a": 1, "b": 9, "c": 3}', '{"a": 1, "b": 2}', 0.4),
        ("json-fields", '{"a": {"b": [2, 1]}}', '{"a": {"b": [1, 2, 3]}}', 0.8),
        ("json-fields", '{"a": true}', '{"a": 1}', 0),
        ("json-fields", 'Here you are: {"a": 1}', '{"a": 1}', 0),
        ("json-fields", "{}", "{}", 1),
        (
            "tool-call",
            format_tool_call("f", a=1, b=2),
            '{"name": "f", "arguments": {"b": 2, "a": 1}}',
            1,
        ),
        (
            "tool-call",
            format_tool_call("f", a=1),
            '{"function": {"name": "f", "arguments": "{\\"a\\":1}"}}',
            1,
        ),
        ("tool-call", format_tool_call("f", a=2), format_tool_call("f", a=1), 0),
        ("tool-call", format_tool_call("g", a=1), format_tool_call("f", a=1), 0),
        ("tool-call", "I would call f.", format_tool_call("f"), 0),
        ("tool-call", "Hello!", "Hi.", 1),
        ("tool-call", format_tool_call("f"), "Hi.", 0),
        ("tool-call", '[{"name": "f", "arguments": "{broken"}]', "Hi.", 0),
        ("final-number", "3 + 4 = 7\n**Final answer:** $1,200.00", "Final answer: 1200", 1),
        ("final-number", "First 45 - 6 = 39.\nFinal answer: 39", "Final answer: 45", 0),
        ("final-number", "She has 45", "Final answer: 45", 0),
        ("final-number", "Final answer: -5 degrees in 2 days", "#### -5", 1),
        ("final-number", "Final answer: 40 + 5 = 45", "45", 1),
        ("final-number", "So \\boxed{1/2}", "0.5", 1),
        ("final-number", "She starts with 7. So she has 10-3 = 7.", "7", 1),
        ("final-number", "She starts with 7. Then I lost count.", "7", 0),
        ("final-number", r"\boxed{\frac{1}{3}}", r"\boxed{\frac{1}{2}}", 0),
        ("final-number", r"\boxed{70{,}000}", "70000", 1),
        ("final-number", "The result is 9 eggs.\nSo she earns 9*2 = 18.", "9", 0),
        ("final-number", "#### Step 1\nAdd.\n#### Step 2\nSo she earns 18.", "18", 1),
        ("final-number", "The answer is not 18.", "18", 0),
        ("final-number", "**Final Answer:**\n$$\n18\n$$", "Final answer: 18", 1),
        ("final-number", "答案是-5", "-5", 1),
        ("final-number", "12,50", "99,50", 0),
        (
            "json-fields",
            '[{"n":"a","q":2},{"n":"b","q":1}]',
            '[{"n":"a","q":1},{"n":"b","q":2}]',
            0.5,
        ),
        ("json-fields", '```json\n{"a": 1}\n```', '```json\n{"a":1}\n```', 1),
        ("tool-call", format_tool_call("f", x=1.0), '{"name": "f", "parameters": {"x": 1}}', 1),
        ("tool-call", format_tool_call("f"), '{"name": "f"}', 1),
        ("tool-call", '<tool_call>{"name": "f", "arguments": {}}</tool_call>', "Hi.", 0),
        ("rouge", "كَتَبَ", "كَذَبَ", 0),
        ("rouge", "the cat sat", "The cat sat down.", 6 / 7),
        ("rouge", "猫が座った", "猫が座った", 1),
        ("rouge", "кошка спит", "кошка ест", 0.5),
        ("chrf", "A tent.", "A tent.", 1),
        ("chrf", "xyz", "A tent.", 0),
    ],
)
def test_scorer_returns_expected_score(scorer, output, reference, expected):
    assert compute_score(scorer, output, reference) == pytest.approx(expected)


def test_final_number_scores_truncated_output_zero():
    assert compute_score("final-number", "She has 3 + 4 = 7", "7", cut_off=True) == 0


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("About 95 you now get in .", 0.2682782411698074),
        ("About 95 species are now agreed .", 0.5889995423074248),
        ("About 95 species are currently agreed .", 0.5071608864657479),
    ],
)
def test_sari_matches_reference_implementation(output, expected):
    """Compare with the values that SARI.py gives for the example in Xu et al. (2016)."""
    references = (
        "About 95 species are currently known .",
        "About 95 species are now accepted .",
        "95 species are now accepted .",
    )
    source = "About 95 species are currently accepted ."
    assert compute_score("sari", output, *references, input_=source) == pytest.approx(
        expected, abs=1e-12
    )


def test_sari_is_one_when_input_output_and_reference_are_equal():
    assert compute_score("sari", "It is fine.", "It is fine.", input_="It is fine.") == 1


def test_macro_f1_weights_classes_equally():
    pairs = [("a", "a"), ("a", "a"), ("a", "b"), ("no idea", "b")]
    metrics = compute_macro_f1([ScorerInput("", output, (label,)) for output, label in pairs])
    assert metrics == {"macro_f1": pytest.approx((0.8 + 0) / 2)}


edge_case_texts = (
    st.text() | st.text('0123456789.,/-$ \n#[]{}":') | st.just("[" * 5000 + "]" * 5000)
)


@pytest.mark.parametrize("scorer", SCORE_FUNCTIONS)
@given(edge_case_texts, edge_case_texts)
def test_score_is_between_zero_and_one_for_any_text(scorer, output, reference):
    assert 0 <= compute_score(scorer, output, reference, input_="some input") <= 1


@pytest.mark.parametrize(
    ("expected", "input_template", "output_template"),
    [
        ("exact", "review {n}", "{class_}"),
        ("token-f1", "who wrote book {n}?", "Author{n} Smith"),
        ("exact", "ticket {n}", "card_payment_wrong_rate_{n}"),
        ("token-f1", "问题{n}", "退款未到账{n}"),
        ("final-number", "zweimal {n}?", "Wir zählen es zu sich selbst dazu.\nAntwort: {n}"),
        ("json-fields", "order {n}", '{{"order": {n}}}'),
        ("tool-call", "order {n}", '{{"name": "find", "arguments": {{"order": {n}}}}}'),
        ("final-number", "twice {n}?", "We add it to itself.\nFinal answer: {n}"),
        ("sari", "The large house{n} was erected by him.", "The house{n} was built by him."),
        ("chrf", "Das Haus{n} ist heute sehr kalt.", "The house{n} is very cold today."),
        ("rouge", "Al: hi{n} Bo: hello, " + "more talk " * 20, "Al greets Bo, who talks of x{n}."),
    ],
)
def test_scorer_is_inferred_from_labels(task, expected, input_template, output_template):
    task.update_settings(instruction="Answer.")
    values = [{"n": n, "class_": 1 + n % 5} for n in range(40)]
    task.upload_examples(
        [
            {"input": input_template.format(**v), "output": output_template.format(**v)}
            for v in values
        ]
    )
    assert task.get_state()["scorer"] == expected
    assert "labels" in task.get_state()["scorer_reason"]
    assert task.update_settings(scorer="chrf")["scorer_reason"] == "It is set on the task."


def test_alternative_references_are_scored_and_macro_f1_is_reported(backend, task):
    task.send_labelled_requests(make_tickets(20))
    task.upload_examples([row | {"references": ["no idea"]} for row in make_tickets(20, start=100)])
    evidence = task.run_to_completion()["evidence"]
    assert 0.2 < evidence["baseline_score"] < 0.8
    assert evidence["baseline_macro_f1"] < evidence["macro_f1"] == 1


def test_plugin_scorers_run_and_api_rejects_import_paths(tmp_path, backend, monkeypatch):
    (tmp_path / "own.py").write_text(
        "def half(text, answer, right): return 0.5 * (answer == right and right in text)\n"
        "def broken(text, answer, right): raise ValueError(text)\n"
    )
    dist_info_directory = tmp_path / "own-1.dist-info"
    dist_info_directory.mkdir()
    (dist_info_directory / "METADATA").write_text("Name: own\nVersion: 1\n")
    (dist_info_directory / "entry_points.txt").write_text(
        "[shotcaller.scorers]\nbroken = own:broken\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Server(tmp_path, "--backend", backend.url, scorers__half="own:half") as server:
        task = Task(server, "own")
        task.send_labelled_requests(make_tickets(40))
        assert server.api.patch(task.path, json={"scorer": "own:half"}).status_code == 400
        task.update_settings(scorer="broken")
        assert task.run_to_completion()["reason"] == "The scorer broken raised ValueError."
        task.update_settings(scorer="half")
        assert task.run_to_completion()["score"] == 0.5


def respond_as_judge(body):
    prompt = body["messages"][-1]["content"]
    if "<assistant>" not in prompt:
        return answer_from_examples(body)
    return "No." if "<assistant>no idea" in prompt else "Yes"


def test_judge_scorer_uses_model_verdicts(backend, task):
    backend.respond = respond_as_judge
    task.send_labelled_requests(make_tickets(40))
    task.update_settings(scorer="judge")
    run = task.run_to_completion()
    assert (run["baseline_score"], run["score"], run["evidence"]["scorer"]) == (0, 1, "judge")


def test_run_fails_when_judge_returns_no_verdict(backend, task):
    task.send_labelled_requests(make_tickets(40))
    task.update_settings(scorer="judge")
    backend.respond = lambda body: "Perhaps."
    assert "judge does not say" in task.run_to_completion()["reason"]


def test_remote_judge_receives_no_private_examples(tmp_path, backend):
    with (
        FakeBackend() as judge,
        Server(tmp_path, "--backend", backend.url, judge__url=judge.url) as server,
    ):
        judge.respond, task = respond_as_judge, Task(server, "judged")
        task.send_labelled_requests(make_tickets(40))
        task.update_settings(scorer="judge")
        assert "may_see_private" in task.run_to_completion()["reason"]
        assert judge.chat_requests == []
        task.update_settings(share_examples=True)
        assert task.run_to_completion()["status"] == "promoted"
        assert judge.chat_requests

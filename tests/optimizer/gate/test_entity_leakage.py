import json

import pytest

from core.demonstration import Demonstration
from core.protocol.chat_request import ChatRequest
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.entity_leakage import EntityLeakageDetector
from tests.support.fake_backend import get_demonstrations


def make_case(text, label):
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    return EvaluationCase(
        request=ChatRequest.parse(json.dumps(body).encode()),
        user_text=text,
        conversation_key="0",
        end_user="",
        is_self_contained=True,
        references=(label,),
    )


def compare_outputs(
    demonstration, pair, output, *, baseline_output="", other_pairs=(), is_classification=False
):
    cases = [make_case(*row) for row in (pair, demonstration, *other_pairs)]
    return EntityLeakageDetector(cases, is_classification).compare_outputs(
        baseline_output, output, cases[0], [Demonstration(*demonstration)]
    )


@pytest.mark.parametrize(
    ("input_template", "output_template", "copied_value", "correct_value"),
    [
        ("play something by {}", '{{"artist": "{}"}}', "nina simone", "miles davis"),
        ("Bitte nach {} senden", "Wir haben die Ware nach {} gesandt", "Kassel", "Bremen"),
        ("请把包裹寄到{}", "包裹已寄往{}", "杭州", "成都"),
        ("{}までの切符をください", "{}行きです", "なごや", "さっぽろ"),
        ("{}에서 출발합니다", "출발: {}", "부산", "대전"),
        ("أرسل الطرد إلى {}", "الوجهة {}", "دمشق", "بيروت"),
        ("{} का टिकट चाहिए", "शहर {}", "दिल्ली", "मुंबई"),
        ("ขอตั๋วไป{}", "ปลายทาง{}", "ภูเก็ต", "เชียงใหม่"),
    ],
    ids=["lowercase", "german", "chinese", "japanese", "korean", "arabic", "hindi", "thai"],
)
def test_extracted_value_is_detected_without_capitals(
    input_template, output_template, copied_value, correct_value
):
    demonstration, pair = (
        (input_template.format(value), output_template.format(value))
        for value in (copied_value, correct_value)
    )
    copied_output, correct_output = demonstration[1], pair[1]
    assert compare_outputs(demonstration, pair, copied_output) == 1
    assert compare_outputs(demonstration, pair, correct_output) == 0
    assert compare_outputs(demonstration, pair, copied_output, baseline_output=copied_output) == 0


def test_json_escapes_do_not_hide_a_value():
    demonstration = ("寄到杭州", json.dumps({"city": "杭州"}))
    assert compare_outputs(demonstration, ("寄到成都", "{}"), '{"city": "杭州"}') == 1


def test_word_that_another_label_generates_is_vocabulary():
    arguments = ("i want a refund", "refund sent"), ("it broke", "we will help"), "refund sent"
    assert compare_outputs(*arguments) == 1
    assert compare_outputs(*arguments, other_pairs=[("wrong size", "a refund is due")]) == 0


def test_style_and_inflections_are_not_leaks():
    demonstration = ("my delivery is late", "sincere apologies for the late delivery")
    pair = ("nothing was delivered", "we will look into it")
    assert compare_outputs(demonstration, pair, "sincere apologies about your delivery") == 0


def test_enum_value_and_class_name_are_not_leaks():
    pairs = [(f"urgent: {text}", '{"priority": "urgent"}') for text in ("fire", "flood", "leak")]
    pair = ("a question", '{"priority": "low"}')
    assert compare_outputs(pairs[0], pair, pairs[0][1], other_pairs=pairs[1:]) == 0
    demonstration, pair = ("what is the exchange rate", "exchange rate"), ("any fees?", "charges")
    assert compare_outputs(demonstration, pair, "exchange rate", is_classification=True) == 0


def test_chance_match_in_the_label_offsets_one_in_an_output():
    demonstration = ("postpone the party", "they postpone it")
    assert compare_outputs(demonstration, ("not today", "they postpone"), "they delay") == -1
    assert compare_outputs(demonstration, ("not today", "they delay"), "they postpone") == 1
    assert compare_outputs(demonstration, ("not today", "they postpone"), "we postpone") == 0


def test_value_at_the_end_of_a_long_request_is_not_a_leak():
    demonstration, padding = ("call ines", "ines"), "happiness " * 10_000
    assert compare_outputs(demonstration, (f"{padding} ines", "olu"), "ines") == 0
    assert compare_outputs(demonstration, (padding, "olu"), "ines") == 1


def test_block_that_copies_lowercase_values_is_rejected(backend, task):
    def make_name(number):
        return "".join(chr(ord("a") + int(digit)) for digit in f"{number:03}") + "son"

    def copy_every_third_output(body):
        if not (demonstrations := get_demonstrations(body)):
            return "?"
        *_, name, number = body["messages"][-1]["content"].split()
        return demonstrations[0][1] if int(number) % 3 == 0 else f"calling {name}"

    backend.respond = copy_every_third_output
    task.update_settings(instruction="Answer the note.", scorer="exact")
    rows = [
        {"input": f"ring {make_name(number)} {number}", "output": f"calling {make_name(number)}"}
        for number in range(120)
    ]
    task.upload_examples(rows, shareable=True)
    run = task.run_to_completion(method="auto", params={"rounds": 0})
    assert (run["status"], "repeat a name" in run["reason"]) == ("rejected", True), run["reason"]

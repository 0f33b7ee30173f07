"""Models for JSON extraction and tool calls, fitted without an embedding model."""

import json
import random
from statistics import fmean

import msgspec
import pytest

from core.prediction.features import encode_text
from core.protocol.tool_calls import ToolCall, format_tool_calls
from optimizer.prediction.extraction import fit_extraction_model, fit_tool_call_model
from optimizer.prediction.training import FitOptions, TrainingRow
from optimizer.scorers.json_fields import iter_json_leaves

PUBLIC_NAMES = {
    *("customer", "name", "email", "order", "total", "items", "quantity", "product", "tags"),
    *("intent", "refund", "exchange", "urgent", "coupon", "summary", "city", "days"),
    *("get_weather", "list_orders"),
}


def encode_input(text):
    return encode_text("", text, with_tokens=True)


def fit_model(pairs, fit=fit_extraction_model):
    """Return the model after a round trip through its stored form."""
    rows = [TrainingRow(encode_input(text), label) for text, label in pairs]
    model = fit(rows, FitOptions(""), PUBLIC_NAMES.__contains__)
    return model and msgspec.msgpack.decode(msgspec.msgpack.encode(model), type=type(model))


def predict_output(model, text):
    (output,) = model.predict(encode_input(text)).outputs
    return output


def generate_word(rng):
    return "".join(rng.choice("bdklmnrstz") + rng.choice("aeiouü") for _ in range(3))


def generate_order(rng):
    name = f"{generate_word(rng)} {generate_word(rng)}".title()
    email = rng.choice([None, f"{generate_word(rng)}@example.com"])
    order, total = f"ab-{rng.randrange(1000, 99999)}", rng.randrange(100, 500000) / 100
    items = [
        {"quantity": rng.randint(1, 20), "product": generate_word(rng)}
        for _ in range(rng.randint(0, 3))
    ]
    intent, is_urgent = rng.choice(["refund", "exchange"]), rng.random() < 0.5
    item_list = " and ".join("{quantity} x {product}".format_map(item) for item in items)
    sentences = [
        f"My name is {name}.",
        f"It is about order {order}.",
        f"I paid ${total:,.2f} in all.",
        f"I spoke to {generate_word(rng).title()} {rng.randint(2, 9)} days ago.",
        "I want my money back." if intent == "refund" else "Please send a replacement.",
        "Hurry, I need it today!" * is_urgent,
        f"Write to {email} please." * bool(email),
        f"I bought {item_list}." * bool(items),
    ]
    rng.shuffle(sentences)
    label = {
        "order": order.upper(),
        "customer": {"name": name, "email": email},
        "total": total,
        "items": items,
        "intent": intent,
        "urgent": is_urgent,
        "coupon": None,
    }
    return " ".join(filter(None, sentences)), label


@pytest.fixture(scope="module")
def order_pairs():
    """Return labels that also have free text, a private key and a private constant."""
    rng = random.Random(0)
    orders = [generate_order(rng) for _ in range(120)]
    return [
        (
            text,
            json.dumps(
                label | {"summary": generate_word(rng), "secret_key": True, "city": "Secretville"}
            ),
        )
        for text, label in orders
    ]


@pytest.fixture(scope="module")
def order_model(order_pairs):
    return fit_model(order_pairs)


def test_draft_equals_the_predictable_part_of_an_unseen_label(order_model):
    rng = random.Random(1)
    orders = [generate_order(rng) for _ in range(50)]
    matches = [
        predict_output(order_model, text) == json.dumps(label, ensure_ascii=False)
        for text, label in orders
    ]
    assert fmean(matches) >= 0.9


def test_every_predicted_value_is_public_or_a_span_of_its_input(order_model):
    rng = random.Random(2)
    texts = ["", " \n", "-", "9" * 5000, "I paid $1,2,3.4.5", "我叫王伟 \u0301\u0301 ² ١٢ İß"]
    for _ in range(100):
        words = " ".join(generate_order(rng)[0] for _ in range(rng.randint(1, 3))).split()
        texts.append(" ".join(word for word in words if rng.random() < 0.8))
    for text in texts:
        prediction = order_model.predict(encode_input(text))
        assert 0 <= prediction.confidence <= 1
        for path, is_boolean, value in iter_json_leaves(json.loads(prediction.outputs[0])):
            assert set(path) <= {*PUBLIC_NAMES, None}
            if isinstance(value, str):
                assert value in PUBLIC_NAMES or value in text.casefold()
            elif not is_boolean:
                assert str(value).removesuffix(".0") in text.replace(",", "") or "١٢" in text


def test_stored_model_has_only_public_names(order_model, order_pairs):
    stored = msgspec.msgpack.encode(order_model).lower()
    assert {"order", "refund"} <= set(order_model.names) <= PUBLIC_NAMES
    assert b"secret" not in stored
    for _, label in order_pairs:
        assert json.loads(label)["customer"]["name"].split()[0].lower().encode() not in stored


def test_fit_is_deterministic(order_model, order_pairs):
    assert fit_model(order_pairs) == order_model


def test_confidence_is_lower_for_an_unrelated_input(order_model):
    text, _ = generate_order(random.Random(3))
    unrelated = order_model.predict(encode_input("What is the capital of Peru?"))
    assert unrelated.confidence < order_model.predict(encode_input(text)).confidence


def test_values_are_found_anywhere_in_a_long_input():
    rng = random.Random(4)

    def generate_pair():
        tags = [generate_word(rng) for _ in range(2)]
        words = [generate_word(rng) for _ in range(400)]
        words.insert(rng.randrange(400), f"\nTags: {', '.join(tags)}.\n")
        is_urgent = rng.random() < 0.5
        words.insert(rng.randrange(400), "Answer immediately, it cannot wait!" * is_urgent)
        label = json.dumps({"tags": tags, "urgent": is_urgent}, ensure_ascii=False)
        return " ".join(words), label

    model = fit_model([generate_pair() for _ in range(80)])
    for text, label in (generate_pair() for _ in range(10)):
        assert predict_output(model, text) == label


@pytest.mark.parametrize(
    ("template", "write_span", "format_label"),
    [
        ("我付了{}元请退款", str, lambda value: json.dumps(value, separators=(",", ":"))),
        ("Summe: {} Euro", lambda total: f"1.{total:03},50", lambda value: json.dumps(value)),
        ("Balance {} now", lambda total: f"-{total}", lambda value: json.dumps(value, indent=2)),
        ("Total {}", str, lambda value: f"```json\n{json.dumps([value])}\n```"),
    ],
)
def test_draft_has_the_number_format_and_json_style_of_the_labels(
    template, write_span, format_label
):
    def generate_pair(total):
        span = write_span(total)
        value = json.loads(span.replace(".", "").replace(",", "."))
        return template.format(span), format_label({"total": value})

    model = fit_model([generate_pair(total) for total in range(1, 300, 10)])
    text, label = generate_pair(777)
    assert predict_output(model, text) == label


@pytest.mark.parametrize(
    "labels",
    [
        [],
        ["plain text"] * 3,
        ["{}", "[]"],
        ['{"private": "Oslo"}'] * 3,
        ['{"summary": "first"}', '{"summary": "second"}'],
        ['{"items":' * 50 + "1" + "}" * 50] * 3,
    ],
)
def test_fit_returns_none_without_a_predictable_field(labels):
    pairs = [("Weather in Oslo", label) for label in labels]
    assert fit_model(pairs) is None
    assert fit_model(pairs, fit_tool_call_model) is None


def test_tool_call_model_predicts_a_public_call_or_no_call():
    rng = random.Random(5)

    def generate_pairs():
        city, days = generate_word(rng).title(), rng.randint(1, 9)
        weather = ToolCall("get_weather", {"city": city, "days": days})
        return [
            (f"Forecast for {city} over {days} days", format_tool_calls([weather])),
            ("Show my orders", format_tool_calls([ToolCall("list_orders", {})])),
            (f"Thanks, {city}", "You are welcome."),
            (f"Open the vault in {city}", format_tool_calls([ToolCall("secret", {"city": city})])),
        ]

    model = fit_model([pair for _ in range(15) for pair in generate_pairs()], fit_tool_call_model)
    pairs = generate_pairs()
    outputs = [model.predict(encode_input(text)).outputs for text, _ in pairs]
    assert outputs == [(pairs[0][1],), (pairs[1][1],), ("",), ()]
    assert set(model.names) == {"get_weather", "list_orders", "city", "days"}

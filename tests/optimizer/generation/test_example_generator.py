import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.generation.output_parsing import parse_input
from optimizer.generation.prompts import WORKED_EXAMPLES
from tests.support.fake_backend import answer_from_examples, is_generator_request
from tests.support.server import make_tickets

INSTRUCTION = "Classify the voice command as AddToPlaylist or GetWeather."
SENTENCE = "Will it rain in Oslo at 5:30?"


@pytest.mark.parametrize(
    "output_template",
    [
        " {}\n",
        '"{}"',
        "Input: {}\nAnswer: GetWeather",
        "1. **Input:** “{}”",
        "Sure! Here is a new input:\n\n{}",
        '```json\n{{"input": "{}", "output": "GetWeather"}}\n```',
    ],
)
def test_parse_input_strips_surrounding_text(output_template):
    assert parse_input(output_template.format(SENTENCE), INSTRUCTION, "GetWeather") == SENTENCE


@pytest.mark.parametrize(
    "output",
    [
        "",
        "...",
        "Get weather.",
        "GetWeather: today",
        "The input is a question about rain.",
        INSTRUCTION,
        WORKED_EXAMPLES[0].input,
    ],
)
def test_parse_input_rejects_unusable_output(output):
    assert parse_input(output, INSTRUCTION, "GetWeather") is None


@pytest.mark.parametrize(
    "output", ["Fix this:\n```py\nx = (\n```\nWhy does it fail?", "Hello all.\nNote: it may rain."]
)
def test_parse_input_preserves_code_blocks_and_notes(output):
    assert parse_input(output, INSTRUCTION, "GetWeather") == output


@given(st.text())
def test_parse_input_returns_stripped_text_or_none(output):
    parsed = parse_input(output, INSTRUCTION, "GetWeather")
    assert parsed is None or parsed == parsed.strip() != ""


def test_duplicate_and_real_inputs_are_regenerated(backend, task):
    duplicate_inputs = iter(["Twice on billing", "twice  on billing!", "SECRET0 on billing"])
    backend.respond = lambda body: (
        (is_generator_request(body) and next(duplicate_inputs, None)) or answer_from_examples(body)
    )
    task.send_labelled_requests(make_tickets(40))
    task.run_to_completion(params={"examples": 6, "iterations": 0})
    inputs = [example["input"].lower() for example in task.list_items("versions")[0]["examples"]]
    assert sorted(text.split()[0] for text in inputs) == ["made-up"] * 5 + ["twice"]

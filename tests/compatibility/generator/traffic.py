"""The inputs, backend handlers and feedback from which the scenarios are built."""

import random

from tests.scripted import INSTRUCTION, TEAMS, is_writing, learner, shots

ORDER_SCHEMA = {
    "type": "object",
    "properties": {"item": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["item", "count"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": ORDER_SCHEMA}}]
PRODUCTS = [f"{name}{'s' * n}" for name in ("kettle", "ladder", "violin") for n in range(8)]
FILLER_WORDS = [f"{first}{second}" for first in "bdfgklmnpr" for second in ("ar", "en", "il", "ot")]


def get_last_text(body):
    return body["messages"][-1]["content"]


def build_classifier(is_correct_without_block, is_correct_with_block):
    """Return a backend handler. Both arguments are predicates on a ticket's number."""

    def respond(body):
        if is_writing(body):
            return learner(body)
        number = int(get_last_text(body).split()[0].removeprefix("secret"))
        is_correct = is_correct_with_block if shots(body) else is_correct_without_block
        return TEAMS[(number + (not is_correct(number))) % 3]

    return respond


def send_traffic(task, rows):
    """Return each row's completion id, expected output and actual output."""
    responses = [task.ask(row["input"]).parse() for row in rows]
    return [
        (response.id, row["output"], response.choices[0].message.content)
        for row, response in zip(rows, responses, strict=True)
    ]


def send_corrections(task, rows):
    labels = [
        {"completion_id": completion_id, "output": expected}
        for completion_id, expected, actual in send_traffic(task, rows)
        if actual != expected
    ]
    task.api.post("/v1/feedback", json=labels).raise_for_status()


def send_scores(task, rows):
    scores = [
        {"completion_id": completion_id, "score": actual == expected}
        for completion_id, expected, actual in send_traffic(task, rows)
    ]
    task.api.post("/v1/feedback", json=scores).raise_for_status()


def send_requested_labels(task, label_requests):
    for request in label_requests:
        output = request["input"].split()[-1]
        task.feedback(completion_id=request["completion_id"], output=output).raise_for_status()


def run_expecting(task, status, **request):
    run = task.run(**request)
    assert run["status"] == status, run
    return run


def build_product_text(number, product):
    """Return an input whose random words keep retrieval scores from being tied."""
    generator = random.Random(number)
    words = generator.sample(FILLER_WORDS, generator.randint(2, 16))
    return f"secret{number} {' '.join(words)} has {product} {product}"


def upload_products(task, build_output):
    task.change(instruction=INSTRUCTION)
    rows = [
        {"input": build_product_text(n, PRODUCTS[n % 24]), "output": build_output(n)}
        for n in range(168)
    ]
    task.upload(rows, shareable=True).raise_for_status()


def build_retrieval_handler(build_output, needs_fixed_examples=False):
    """Return a handler that is correct only after a demonstration of the same product."""

    def respond(body):
        if is_writing(body):
            return learner(body)
        words = get_last_text(body).split()
        if not words[0].startswith("secret") or not shots(body):
            return "no idea"
        number = int(words[0].removeprefix("secret"))
        has_product = any(text.split()[-1] == words[-1] for text, _ in shots(body)[-4:])
        # Retrieval alone adds at most 16 demonstrations.
        is_too_short = needs_fixed_examples and number % 5 < 2 and len(shots(body)) <= 16
        return build_output(number) if has_product and not is_too_short else "no idea"

    return respond


def get_team(number):
    return TEAMS[number % 3]

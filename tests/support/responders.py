"""Reusable values for `FakeBackend.respond`."""

import asyncio
import re

from tests.support.fake_backend import (
    TEAMS,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
)


def copy_matching_demonstration(body):
    """Return the output of the last demonstration whose final word matches the request's.

    Hints are ignored.
    """

    def get_final_word(text):
        return strip_hint(text).split()[-1]

    product = get_final_word(body["messages"][-1]["content"])
    outputs = [
        output for text, output in get_demonstrations(body) if get_final_word(text) == product
    ]
    return (
        answer_from_examples(body) if is_generator_request(body) else (outputs or ["no idea"])[-1]
    )


def strip_hint(text):
    return text.split("\n\n(Suggested ")[0]


def get_hint(body):
    """Return the prediction after the last message's text, or None."""
    content = body["messages"][-1]["content"]
    text = content if isinstance(content, str) else content[-1]["text"]
    match = re.search(r"\(Suggested answer: (.*)\)$", text)
    return match and match[1]


def follow_hint(body):
    """Repeat the hint if the prompt demonstrates one."""
    if is_generator_request(body):
        return answer_from_examples(body)
    has_demonstration = "(Suggested answer: " in str(body["messages"][:-1])
    return (has_demonstration and get_hint(body)) or "no idea"


def make_delayed_responder(delay_seconds):
    """Return a responder that calls `answer_from_examples` after `delay_seconds`."""

    async def respond(body):
        await asyncio.sleep(delay_seconds)
        return answer_from_examples(body)

    return respond


def make_rule_based_responder(is_correct_without_block, is_correct_with_block):
    """Return a responder for `make_tickets` rows. Both predicates take the ticket number."""

    def respond(body):
        if is_generator_request(body):
            return answer_from_examples(body)
        number = _parse_ticket_number(body)
        predicate = is_correct_with_block if get_demonstrations(body) else is_correct_without_block
        return TEAMS[(number + (not predicate(number))) % 3]

    return respond


def _parse_ticket_number(body):
    return int(body["messages"][-1]["content"].split()[0].removeprefix("secret"))

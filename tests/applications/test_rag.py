import json
import re
from random import Random

import pytest

from tests.support.server import QUICK_AUTO_METHOD, Task, wait_until

INSTRUCTION = "Answer the question from the documents."
WORDS = [f"{start}{end}" for start in ("ba", "do", "fi", "ku", "mo", "ze") for end in "lmnprstv"]
HEADINGS = {
    "numbered": lambda number, text: f"Document {number}: {text}",
    "tagged": lambda number, text: f'<doc id="{number}">\n{text}\n</doc>',
    "titled": lambda number, text: f"Source: file{len(text)}.txt\nContent: {text}",
    "bulleted": lambda number, text: f"- {text}",
}
# Each has a function for one passage, a separator, and a format for the whole list.
LIST_STYLES = {
    "json": (lambda number, text: json.dumps({"id": number, "text": text}), ", ", "[{}]"),
    "inline-tags": (lambda number, text: f"<passage>{text}</passage>", "", "{}"),
    "ruled": (lambda number, text: text, "\n\n---\n\n", "{}"),
    "cited": (lambda number, text: f"{text}\n(From page {len(text)} of the wiki)", "\n\n", "{}"),
    "lettered": (lambda number, text: f"Excerpt {chr(64 + number)}) {text}", "\n", "{}"),
}


def make_request(number, passage_count, location="system", heading="numbered"):
    """Return the messages and the answer. The first passage has the answer."""
    random = Random(number)

    def make_sentence():
        return " ".join(random.choices(WORDS, k=12)).capitalize() + "."

    facts = [f"Item{number}kept in{number} room{number}.", *[""] * passage_count]
    passages = [f"{make_sentence()} {fact} Private{number} {make_sentence()}" for fact in facts]
    format_item, separator, form = LIST_STYLES.get(heading) or (HEADINGS[heading], "\n\n", "{}")
    items = map(format_item, range(1, passage_count + 1), passages)
    context = form.format(separator.join(items))
    question = f"item{number} {' '.join(random.choices(WORDS, k=4))}"
    system, user = f"{INSTRUCTION}\n\n{context}".strip(), question
    if location == "user":
        system, user = INSTRUCTION, f"Context:\n{context}\n\nQuestion: {question}"
    elif location == "unlabelled":
        system, user = INSTRUCTION, f"{context}\n\n{question}?".strip()
    return [
        {"role": "system", "content": system},
        {"role": "user", "content": user},
    ], f"room{number}"


def upload_requests(task, passage_counts, shareable, **layout):
    rows = []
    for number in range(60):
        messages, answer = make_request(
            number, passage_counts[number % len(passage_counts)], **layout
        )
        rows.append({"messages": messages, "output": answer})
    task.upload_examples(rows, shareable=shareable).raise_for_status()


def answer_like_the_demonstrations(body):
    """Answer only if the prompt has a demonstration whose output is in its own passage."""
    system, last = body["messages"][0]["content"], body["messages"][-1]["content"]
    if system.startswith("Write two short"):
        return f"Thing{body['seed']}kept in0 box{body['seed']}."
    if system.startswith("Write one question"):
        return f"Where is {last.split()[1].lower()}?"
    if system.startswith("Copy the few words"):
        return re.search(r"box\d+", last)[0]
    text = "\n".join(message["content"] for message in body["messages"])
    has_grounded_example = re.search(r"kept in\d+ (\w+)\.[^.]*\n(Output: )?\1\n", text)
    number = re.search(r"item(\d+)", last)
    return f"room{number[1]}" if has_grounded_example and number else "That is not known."


@pytest.mark.parametrize("location", ["system", "user", "unlabelled"])
@pytest.mark.parametrize("shareable", [False, True])
def test_demonstrations_have_a_passage_and_precede_the_context(backend, task, location, shareable):
    backend.respond = answer_like_the_demonstrations
    upload_requests(task, [3], shareable, location=location)
    run = task.run_to_completion(**QUICK_AUTO_METHOD)
    assert (run["status"], run["score"]) == ("promoted", 1), run["reason"]
    assert (
        run["evidence"]["tokens_added"]["cached"] > 5 * run["evidence"]["tokens_added"]["uncached"]
    )

    def get_served_prompt(number, passage_count):
        messages, answer = make_request(number, passage_count, location)
        wait_until(
            lambda: task.send_chat(messages=messages).parse().choices[0].message.content == answer
        )
        return "\n".join(row["content"] for row in backend.chat_requests[-1].body["messages"])

    prompts = [get_served_prompt(100 + count, count) for count in (0, 1, 2, 6)]
    blocks = {prompt.partition("Document 1")[0] for prompt in prompts[1:]}
    (block,) = blocks
    assert set(re.findall(r"kept in\d+ ([a-z]+)", block)) == {"room" if shareable else "box"}
    assert "Private" not in block


@pytest.mark.parametrize("location", ["system", "user"])
@pytest.mark.parametrize("heading", HEADINGS)
@pytest.mark.parametrize("passage_counts", [[3], [1], [2, 3, 4]])
def test_template_has_no_heading_of_a_later_passage(server, location, heading, passage_counts):
    task = Task(server, f"rag-{location}-{heading}-{len(passage_counts)}-{passage_counts[0]}")
    upload_requests(task, passage_counts, False, location=location, heading=heading)
    instruction = task.get_state()["instruction"]
    assert instruction.startswith(INSTRUCTION)
    assert instruction.count("…") <= 1 + (location == "user") + (heading == "titled")
    if passage_counts != [1]:
        assert not re.search("Document|doc |Source|Content|- ", instruction)


@pytest.mark.parametrize("location", ["system", "user", "unlabelled"])
@pytest.mark.parametrize("style", LIST_STYLES)
def test_template_has_one_item_of_a_list_with_any_markup(task, location, style):
    passage_counts = [2, 3, 4] if style == "lettered" else [3]
    upload_requests(task, passage_counts, False, location=location, heading=style)
    instruction = task.get_state()["instruction"]
    assert instruction.startswith(INSTRUCTION)
    assert len(re.findall('"text"|<passage>|---|From page|Excerpt', instruction)) <= (
        style != "ruled"
    )


def test_lettered_options_are_not_taken_for_passages(task):
    def make_input(number):
        texts = [" ".join(Random(4 * number + n).choices(WORDS, k=10)) for n in range(4)]
        return "Question: {}\nOption A) {}\nOption B) {}\nOption C) {}".format(*texts)

    task.upload_examples([{"input": make_input(n), "output": "A"} for n in range(30)])
    assert "Option C) …" in task.get_state()["instruction"]


def test_numbered_sentence_pair_is_not_taken_for_passages(task):
    def make_text(seed):
        return " ".join(Random(seed).choices(WORDS, k=12))

    rows = [
        {
            "input": f"Compare them.\nSentence 1: {make_text(n)}\nSentence 2: {make_text(-n - 99)}",
            "output": "same",
        }
        for n in range(30)
    ]
    task.upload_examples(rows)
    assert task.get_state()["instruction"] == "Compare them.\nSentence 1: …\nSentence 2: …"

"""Tests that an example keeps its half of the split, together with its conversation."""

from contextlib import closing

import pytest
from sqlmodel import select

from core.protocol.chat_request import ChatRequest
from core.text.normalization import compute_fingerprint
from optimizer.dataset.cases import is_held_out
from store.database import Database
from store.tables import Example
from tests.support.fake_backend import INSTRUCTION
from tests.support.server import make_messages, make_tickets, make_user_message

ORIGINAL_TURN, EDITED_TURN = "I was charged twice.", "I was billed twice."
REWRITTEN_TURN = "Where is my invoice?"


def send_conversations(task, rows, *earlier_texts, later_texts=()):
    """Label one request for each row, with `earlier_texts` before its input."""
    for row in rows:
        first_text, *other_texts = *earlier_texts, row["input"], *later_texts
        messages = make_messages(first_text)
        for text in other_texts:
            messages += [{"role": "assistant", "content": "billing"}, make_user_message(text)]
        task.send_labelled_requests([row], messages=messages)


def run_and_get_keys(server, task):
    """Return each example's stored key by its user messages, after a run that makes no call."""
    task.run_to_completion(budget_tokens=1)
    with closing(Database(server.database_url)) as database, database.read() as session:
        return {
            tuple(ChatRequest.parse(example.request).user_texts): example.conversation_key
            for example in session.exec(select(Example).filter_by(task_id=task.name))
        }


@pytest.mark.parametrize(
    ("has_earlier_run", "new_turn", "new_count"),
    [(True, EDITED_TURN, 3), (False, EDITED_TURN, 3), (False, REWRITTEN_TURN, 25)],
)
def test_editing_few_shot_turn_changes_no_key(server, task, has_earlier_run, new_turn, new_count):
    send_conversations(task, make_tickets(25), ORIGINAL_TURN)
    if has_earlier_run:
        run_and_get_keys(server, task)
    send_conversations(task, make_tickets(new_count, start=24), new_turn)
    keys = run_and_get_keys(server, task)
    assert len(keys) == 25 + new_count
    assert keys == {texts: compute_fingerprint(texts[1]) for texts in keys}
    assert task.get_state()["instruction"] == INSTRUCTION


def test_search_sees_only_training_half_after_edit(backend, task):
    send_conversations(task, make_tickets(30), ORIGINAL_TURN)
    send_conversations(task, make_tickets(30, start=30), EDITED_TURN)
    backend.respond = lambda body: body["messages"][-1]["content"].split()[-1]
    assert "every training label right" in task.run_to_completion()["reason"]
    inputs = {call.body["messages"][-1]["content"] for call in backend.evaluation_requests}
    all_inputs = [row["input"] for row in make_tickets(60)]
    assert inputs == {text for text in all_inputs if not is_held_out(compute_fingerprint(text))}


def test_later_turn_inherits_key_that_predates_its_prefix(server, task):
    send_conversations(task, make_tickets(25), ORIGINAL_TURN)
    early_rows = make_tickets(2, start=100)
    send_conversations(task, early_rows, REWRITTEN_TURN)
    first_keys = run_and_get_keys(server, task)
    send_conversations(task, make_tickets(12, start=200), REWRITTEN_TURN)
    send_conversations(task, early_rows, REWRITTEN_TURN, later_texts=["thanks"])
    keys = run_and_get_keys(server, task)
    assert keys.items() >= first_keys.items()
    for row in early_rows:
        assert keys[REWRITTEN_TURN, row["input"], "thanks"] == keys[REWRITTEN_TURN, row["input"]]
    for row in make_tickets(12, start=200):
        assert keys[REWRITTEN_TURN, row["input"]] == compute_fingerprint(row["input"])


def test_turns_share_key_of_first_message(server, task):
    send_conversations(task, [*make_tickets(25), {"input": "thanks", "output": "billing"}])
    run_and_get_keys(server, task)
    send_conversations(task, make_tickets(10, start=20), later_texts=["thanks"])
    keys = run_and_get_keys(server, task)
    assert keys == {texts: compute_fingerprint(texts[0]) for texts in keys}


def test_request_inherits_key_of_upload_without_template(server, task):
    template, rows = "Please route this support ticket: {}\nTeam:", make_tickets(30)
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(rows[:10])
    run_and_get_keys(server, task)
    send_conversations(task, [row | {"input": template.format(row["input"])} for row in rows])
    keys = run_and_get_keys(server, task)
    for row in rows[:10]:
        assert keys[(template.format(row["input"]),)] == compute_fingerprint(row["input"])

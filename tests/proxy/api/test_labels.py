import itertools
import time

import pytest
from starlette.responses import JSONResponse

from core import ids
from tests.support.fake_backend import make_completion
from tests.support.server import get_error_message, make_messages, make_tickets


def list_example_pairs(task):
    return [(example["input"], example["output"]) for example in task.list_items("examples")]


@pytest.mark.parametrize("is_streaming", [False, True])
def test_immediate_feedback_finds_its_completion(task, is_streaming):
    for number in range(15):
        completion = task.send_chat(f"text {number}", stream=is_streaming).parse()
        completion_id = list(completion)[-1].id if is_streaming else completion.id
        task.send_feedback(completion_id=completion_id, output="billing").raise_for_status()
    assert len(list_example_pairs(task)) == 15


def test_latest_label_wins_and_repeated_label_is_idempotent(task):
    completion_id = task.send_chat("late parcel").parse().id
    outcomes = [
        task.send_feedback(completion_id=completion_id, output=output).json()["example"]
        for output in ("billing", "shipping", "shipping")
    ]
    assert outcomes == ["added", "updated", "unchanged"]
    assert list_example_pairs(task) == [("late parcel", "shipping")]
    assert task.list_items("examples")[0]["shareable"] is False


def test_full_score_creates_example_and_lower_score_removes_it(task):
    completion_id = task.send_chat("late parcel").parse().id
    task.send_feedback(completion_id=completion_id, score=True)
    assert list_example_pairs(task) == [("late parcel", "no idea")]
    task.send_feedback(completion_id=completion_id, score=0.5)
    assert list_example_pairs(task) == []


def test_low_score_keeps_corrected_example(task):
    completion_id = task.send_chat("late parcel").parse().id
    task.send_feedback(completion_id=completion_id, output="shipping")
    task.send_feedback(completion_id=completion_id, score=0)
    assert list_example_pairs(task) == [("late parcel", "shipping")]


def test_partial_score_keeps_explicitly_labelled_example(task):
    task.upload_examples([{"input": "uploaded", "output": "no idea"}])
    task.send_labelled_requests([{"input": "confirmed", "output": "no idea"}], system=None)
    for text, score in itertools.product(("uploaded", "confirmed"), (1, 0.9)):
        task.send_feedback(completion_id=task.send_chat(text, system=None).parse().id, score=score)
    assert len(list_example_pairs(task)) == 2


@pytest.mark.parametrize("finish_reason", ["length", "abort"])
def test_truncated_output_creates_no_example(backend, task, finish_reason):
    truncated_completion = make_completion(
        {"role": "assistant", "content": "The te"}, finish_reason=finish_reason
    )
    backend.respond = lambda body: JSONResponse(truncated_completion)
    assert (
        task.send_feedback(completion_id=task.send_chat().parse().id, score=1).json()["example"]
        == "none"
    )


def test_reference_id_resolves_request_and_its_retries(task):
    task.send_chat("one", extra_headers={"X-Reference-Id": "41"})
    task.send_chat("one", metadata={"reference_id": "41"})
    task.send_feedback(task=task.name, reference_id=41, output="billing").raise_for_status()
    assert list_example_pairs(task) == [("one", "billing")]


def test_reference_id_shared_by_different_requests_returns_409(task):
    completion_ids = [
        task.send_chat(text, metadata={"reference_id": "7"}).parse().id for text in ("one", "two")
    ]
    response = task.send_feedback(task=task.name, reference_id="7", output="billing")
    assert all(
        completion_id in get_error_message(response, 409) for completion_id in completion_ids
    )
    assert list_example_pairs(task) == []


@pytest.mark.parametrize(
    ("age_seconds", "expected_status"), [(0, 503), (3600, 404), (40 * 86400, 410), (-999, 404)]
)
def test_status_for_unknown_completion_id_depends_on_its_age(task, age_seconds, expected_status):
    completion_id = ids.get_min_id_at(ids.COMPLETION_PREFIX, time.time() - age_seconds) + "0" * 18
    response = task.send_feedback(completion_id=completion_id, output="billing")
    assert completion_id in get_error_message(response, expected_status)
    assert ("retry-after" in response.headers) == (expected_status == 503)


def test_feedback_batch_is_atomic(task):
    valid_item = {"completion_id": task.send_chat().parse().id, "output": "billing"}
    response = task.api.post(
        "/v1/feedback", json=[valid_item, valid_item | {"completion_id": "chatcmpl-5"}]
    )
    assert "chatcmpl-5" in get_error_message(response, 404)
    assert list_example_pairs(task) == []


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("{", "Invalid JSON"),
        ('{"output": "a"}', "completion_id"),
        ('{"completion_id": "a"}', "output"),
        ('{"completion_id": "a", "score": 5}', "score"),
        ('{"completion_id": "a", "score": NaN}', "score"),
        ('{"completion_id": "a", "output": " "}', "empty"),
        ('{"completion_id": "a", "output": NaN}', "output"),
        ('{"completion_id": "a", "ouptut": "b"}', "ouptut"),
        ('{"task": "a b", "reference_id": "1", "score": 1}', "task id"),
        ('[{"completion_id": "a", "score": 1}, 3]', "body[1]"),
    ],
)
def test_invalid_feedback_returns_400_with_cause(server, body, expected_message):
    assert expected_message in get_error_message(server.api.post("/v1/feedback", content=body), 400)


def test_upload_reports_added_updated_and_unchanged_counts(task):
    assert task.upload_examples(make_tickets(3)).json() == {
        "added": 3,
        "updated": 0,
        "unchanged": 0,
    }
    rows = make_tickets(4)
    rows[0]["output"] = "other"
    assert task.upload_examples(rows).json() == {"added": 1, "updated": 1, "unchanged": 2}
    assert list_example_pairs(task) == [(row["input"], row["output"]) for row in rows]


def test_upload_accepts_chat_rows_and_non_string_labels(task):
    chat_row = {"messages": [*make_messages("one"), {"role": "assistant", "content": "billing"}]}
    task.upload_examples(
        [chat_row, {"input": "two", "output": 0}, {"input": "three", "output": {"a": [1]}}]
    )
    assert list_example_pairs(task) == [("one", "billing"), ("two", "0"), ("three", '{"a":[1]}')]


@pytest.mark.parametrize(
    "row",
    [
        {"input": "a"},
        {"input": "", "output": "a"},
        "text",
        {"messages": make_messages("unanswered")},
    ],
)
def test_malformed_row_rejects_entire_upload(task, row):
    assert "body[2]" in get_error_message(task.upload_examples([*make_tickets(2), row]), 400)
    assert task.api.get(task.path).status_code == 404


def test_editing_example_resets_shareable(task):
    task.upload_examples(make_tickets(2), shareable=True)
    first, second = task.list_items("examples")
    assert first["shareable"] is True
    updated = task.api.patch(f"{task.path}/examples/{first['id']}", json={"output": "other"}).json()
    assert (updated["output"], updated["shareable"]) == ("other", False)
    task.api.delete(f"{task.path}/examples/{second['id']}").raise_for_status()
    assert task.list_items("examples") == [updated]

"""Tests that a task with long prompts is read through a sample of bounded size."""

import re
from collections import Counter

import pytest

from core.text.tokenization import pad_tokens
from core.text.word_search import SearchableText
from optimizer.dataset.row_sampling import MAX_ROW_BYTES, sample_within_bytes
from tests.support.fake_backend import INSTRUCTION
from tests.support.server import make_tickets


def test_sample_is_bounded_and_independent_of_size_and_order():
    byte_counts = {row_id: 100_000 if row_id % 2 else 100 for row_id in range(20_000)}
    sampled_ids = sample_within_bytes(byte_counts, 40_000_000)
    assert 39_900_000 <= sum(map(byte_counts.get, sampled_ids)) <= 40_000_000
    counts = Counter((row_id % 2, row_id < 10_000) for row_id in sampled_ids)
    assert list(counts.values()) == pytest.approx([len(sampled_ids) / 4] * 4, rel=0.2)
    assert sample_within_bytes(dict(reversed(byte_counts.items())), 40_000_000) == sampled_ids


@pytest.mark.parametrize("phrase", ["Ann Lee", "ann", "nn", "lee ann", "a", "filler", "退款", "?!"])
def test_windowed_search_agrees_with_full_tokenization(phrase):
    text = f"{'filler ' * 1000}(ANN,\n Lee) 申请退款 {'data ' * 1000}"
    tokens = pad_tokens(phrase)
    assert (tokens in SearchableText(text)) == (tokens in pad_tokens(text))


def test_run_samples_examples_that_borrow_a_long_system_prompt(task):
    system = f"{INSTRUCTION} {'x' * 100_000}"
    task.send_labelled_requests(make_tickets(25), system=system)
    task.upload_examples(make_tickets(1000, start=100))
    task.update_settings(instruction=INSTRUCTION)
    run = task.run_to_completion(budget_tokens=1)
    (unread_count,) = re.findall(r"random sample, without (\d+)", " ".join(run["notes"]))
    assert 1025 - int(unread_count) == 399


def test_oversized_example_is_excluded_with_its_reason(task):
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(30))
    task.send_labelled_requests([{"input": "x" * MAX_ROW_BYTES, "output": "billing"}])
    task.run_to_completion(budget_tokens=1)
    reasons = [row["misfit"] for row in task.list_items("examples")]
    assert reasons == [*[None] * 30, "Its request and output exceed 4,000,000 bytes."]


def test_run_that_has_no_time_after_setup_does_not_blame_live_traffic(labelled_task):
    labelled_task.start_run(time_limit_seconds=0.001)
    assert "time limit" in labelled_task.wait_for_run()["reason"]


def test_run_counts_the_tokens_of_a_request_once(backend, labelled_task):
    assert labelled_task.run_to_completion()["status"] == "promoted"
    bodies = [call.raw_body for call in backend.requests if call.path == "/tokenize"]
    assert set(Counter(bodies).values()) == {1}

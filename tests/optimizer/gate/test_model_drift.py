"""Tests of runs after the backend's weights have changed under the same model name."""

import asyncio
from random import Random

import pytest

from optimizer.llm.staleness_check import StalenessCheck
from tests.support.fake_backend import answer_from_examples, get_demonstrations
from tests.support.responders import make_rule_based_responder
from tests.support.server import make_tickets


def has_cleared_cache(run):
    return any("response cache was cleared" in note for note in run["notes"])


@pytest.mark.parametrize("has_cached_responses", [True, False])
def test_block_that_trails_no_block_is_rolled_back_without_new_labels(
    backend, task, has_cached_responses
):
    backend.respond = make_rule_based_responder(lambda n: n % 2, lambda n: True)
    task.send_labelled_requests(make_tickets(80), temperature=0)
    assert task.run_to_completion()["status"] == "promoted"
    if has_cached_responses:
        assert task.run_to_completion()["baseline_score"] == 1
    else:
        # The request bodies, and so the cache keys, include the parameters of the latest request.
        task.send_labelled_requests(make_tickets(80), temperature=0, seed=1)
    backend.respond = make_rule_based_responder(lambda n: n % 2, lambda n: False)
    run = task.run_to_completion()
    assert "older than its promotion" in run["reason"]
    assert (run["challenges"], run["baseline_score"]) == (1, 0)
    assert has_cleared_cache(run) is has_cached_responses
    assert task.get_state()["active_version"] is None


def test_harmful_block_is_replaced_and_stale_rows_are_deleted(backend, labelled_task):
    labelled_task.run_to_completion()
    (version,) = labelled_task.list_items("versions")
    served_block = [(example["input"], example["output"]) for example in version["examples"]]
    assert not has_cleared_cache(labelled_task.run_to_completion())
    backend.respond = lambda body: (
        "no idea" if get_demonstrations(body) == served_block else answer_from_examples(body)
    )
    labelled_task.update_settings(promotion="manual")
    run = labelled_task.run_to_completion(seed=2)
    assert (run["status"], run["baseline_score"], run["score"]) == ("proposed", 0, 1)
    assert has_cleared_cache(run)
    repeated_run = labelled_task.run_to_completion(seed=2)
    assert (repeated_run["baseline_score"], has_cleared_cache(repeated_run)) == (0, False)


def measure_stale_fraction(sample_cached, sample_new):
    """Return how often a `StalenessCheck` fails. Both functions map a `Random` to an output."""
    random = Random(0)

    async def resend_request():
        return [sample_new(random)]

    async def run_check():
        check = StalenessCheck()
        while not check.has_passed and not check.is_stale:
            await check.add_sample([sample_cached(random)], await resend_request(), resend_request)
        return check.is_stale

    async def run_checks():
        return sum([await run_check() for _ in range(1000)]) / 1000

    return asyncio.run(run_checks())


@pytest.mark.parametrize(("flip_probability", "max_fraction"), [(0, 0), (0.02, 0.03), (0.3, 0.35)])
def test_noisy_classifier_rarely_fails_staleness_check(flip_probability, max_fraction):
    def sample_class(random):
        return "billing" if random.random() < flip_probability else "returns"

    assert measure_stale_fraction(sample_class, sample_class) <= max_fraction


def test_sampled_text_fails_staleness_check_only_if_its_vocabulary_changes():
    def make_sampler(prefix):
        return lambda random: " ".join(f"{prefix}{n}" for n in random.sample(range(30), 20))

    assert measure_stale_fraction(make_sampler("a"), make_sampler("a")) <= 0.01
    assert measure_stale_fraction(make_sampler("a"), make_sampler("b")) >= 0.99


def test_change_in_half_of_outputs_fails_staleness_check():
    def sample_class(random):
        return random.choice(["billing", "returns"])

    assert measure_stale_fraction(sample_class, lambda random: "returns") >= 0.95

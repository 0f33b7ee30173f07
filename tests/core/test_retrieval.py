import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from core.prompt.components.retrieval import Retrieval
from core.retrieval.corpus import RetrievalCorpus
from core.retrieval.index import RetrievalIndex
from core.text.patterns import ANY_TEXT
from store import versions
from store.database import Database
from tests.support.fake_backend import get_demonstrations
from tests.support.server import wait_until

WORDS = ["red", "green", "blue", "fish", "bird", "moss", "rain"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join)


def make_corpus(pairs, model="", has_classes=False):
    return RetrievalCorpus(
        tuple(Demonstration(*pair) for pair in pairs), ANY_TEXT, has_classes, model
    )


@settings(max_examples=10)
@given(st.lists(texts, min_size=10, max_size=14, unique=True), st.sampled_from([0, 4]))
def test_excluded_example_is_equivalent_to_corpus_without_it(inputs, output_weight):
    pairs = [(f"{text} n{n}" + " pad" * n, "ab"[n % 2]) for n, text in enumerate(inputs)]
    full_corpus, reduced_corpus = (
        make_corpus(rows, has_classes=True) for rows in (pairs, pairs[1:])
    )
    retrieved = RetrievalIndex(full_corpus).search(pairs[0][0], 1, output_weight, excluded_index=0)
    assert retrieved == RetrievalIndex(reduced_corpus).search(pairs[0][0], 1, output_weight)


@given(st.text())
def test_any_query_retrieves_requested_number_of_examples(text):
    assert len(set(INDEX.search(text, 3, 4))) == 3


CORPUS = make_corpus([(word, word.upper()) for word in WORDS])
INDEX = RetrievalIndex(CORPUS)


@pytest.mark.parametrize(
    ("is_model_available", "static_pairs", "expected", "version", "reason"),
    [
        (True, [("a", "A")], ["a", "fish"], "1", None),
        (False, [("a", "A")], ["a", "fish"], "1", "nearest-unavailable"),
        (False, [], ["fish"], "1", "nearest-unavailable"),
    ],
)
def test_retrieved_examples_follow_static_examples_and_word_features_replace_a_missing_model(
    server, backend, task, tmp_path, is_model_available, static_pairs, expected, version, reason
):
    corpus = make_corpus(
        [(word, "x") for word in WORDS], "" if is_model_available else str(tmp_path)
    )
    block = PromptBlock.from_demonstrations(Demonstration(*pair) for pair in static_pairs)
    block = block.with_component(Retrieval(corpus, 1, 0))
    task.update_settings()
    with Database(server.database_url).write() as session:
        versions.add_version(session, task.name, block)
    task.api.put(f"{task.path}/active", json={"version": 1}).raise_for_status()

    def has_retrieved_example():
        task.send_chat("one fish")
        return len(get_demonstrations(backend.chat_requests[-1].body)) > len(static_pairs)

    wait_until(has_retrieved_example)  # A request waits only briefly for the index to load.
    headers = task.send_chat("one fish").headers
    assert (headers["x-shotcaller-version"], headers.get("x-shotcaller-reason")) == (
        version,
        reason,
    )
    assert [text for text, _ in get_demonstrations(backend.chat_requests[-1].body)] == expected


def test_open_ended_examples_with_other_entities_are_ordered_first():
    corpus = make_corpus(
        [("red fish for Ines", "Ines"), ("blue fish", "none"), ("fish for Olu", "Olu")]
    )
    retrieved = RetrievalIndex(corpus).search("red fish for Olu", 3, 0)
    assert [demonstration.output for demonstration in retrieved] == ["Ines", "none", "Olu"]

import asyncio
import threading
from collections import Counter

import pytest

from core import inference_pool
from core.demonstration import Demonstration
from core.prompt.components.base import ComponentUnavailableError, RenderOptions
from core.prompt.components.retrieval import Retrieval
from core.protocol.chat_request import ChatRequest
from core.retrieval import embedding
from core.retrieval.corpus import RetrievalCorpus
from core.retrieval.index import RetrievalIndex
from core.text.patterns import ANY_TEXT

REQUEST = ChatRequest.parse(b'{"model": "m", "messages": [{"role": "user", "content": "item7"}]}')
LABELS = ["billing"] * 20 + ["shipping"] * 4 + ["returns"] * 2


def make_retrieval(count, embedding_model=""):
    rows = tuple(Demonstration(f"item{index}", label) for index, label in enumerate(LABELS))
    return Retrieval(RetrievalCorpus(rows, ANY_TEXT, True, embedding_model), count, 0)


def render_fallback(component, is_live=True):
    with pytest.raises(ComponentUnavailableError) as raised:
        asyncio.run(component.render(REQUEST, RenderOptions(is_live=is_live)))
    return raised.value.fallback


@pytest.mark.parametrize(
    ("owner", "function_name", "embedding_model"),
    [(embedding, "load_token_encoder", "slow-model"), (RetrievalIndex, "search", "")],
)
def test_timeout_falls_back_to_class_balanced_sample(
    monkeypatch, owner, function_name, embedding_model
):
    is_finished = threading.Event()
    monkeypatch.setattr(inference_pool, "_LOAD_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(inference_pool, "_QUEUE_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(owner, function_name, lambda *_: is_finished.wait())
    try:
        fallback = render_fallback(make_retrieval(6, embedding_model))
    finally:
        is_finished.set()
    assert Counter(row.output for row in fallback.demonstrations) == dict.fromkeys(LABELS, 2)


def test_missing_model_falls_back_for_live_requests_only(tmp_path):
    component = make_retrieval(1, str(tmp_path))
    assert render_fallback(component, is_live=False) is None
    assert [row.input for row in render_fallback(component).demonstrations] == ["item7"]


def test_sample_larger_than_corpus_has_each_demonstration_once():
    corpus = make_retrieval(1).corpus
    assert Counter(corpus.sample_demonstrations(100)) == Counter(corpus.demonstrations)

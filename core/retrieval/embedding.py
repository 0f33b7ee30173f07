"""Token and sentence embeddings from a small ONNX model that runs on one CPU core."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_WEIGHTS_FILENAME = "onnx/model_quantized.onnx"
_TOKENIZER_FILENAME = "tokenizer.json"
_WINDOW_TOKENS = 128


class TokenWindow(NamedTuple):
    """The model's output for up to 128 tokens, including the special tokens at both ends."""

    vectors: NDArray[np.float32]
    offsets: NDArray[np.int32]
    """The start and end of each token in the text. They are equal for a special token."""


TokenEncoder = Callable[[str], Iterator[TokenWindow]]
Encoder = Callable[[str], NDArray[np.int8]]


@cache
def load_token_encoder(model: str) -> TokenEncoder:
    """Return a function that lazily encodes consecutive windows of a text.

    `model` is a directory or a Hugging Face repository.
    """
    # onnxruntime sends telemetry on import, before its API for disabling that can be called.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(_resolve_model_file(model, _TOKENIZER_FILENAME))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_WINDOW_TOKENS)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(_resolve_model_file(model, _WEIGHTS_FILENAME), options)
    input_names = [model_input.name for model_input in session.get_inputs()]

    def encode_windows(text: str) -> Iterator[TokenWindow]:
        first_window = tokenizer.encode(text)
        for window in (first_window, *first_window.overflowing):
            token_ids = np.array([window.ids], np.int64)
            inputs = {
                "input_ids": token_ids,
                "attention_mask": np.ones_like(token_ids),
                "token_type_ids": token_ids * 0,
            }
            vectors = session.run(None, {name: inputs[name] for name in input_names})[0][0]
            yield TokenWindow(vectors, np.array(window.offsets, np.int32))

    return encode_windows


def load_encoder(model: str) -> Encoder:
    """Return a function that maps a text to the mean-pooled, int8 embedding of its first window.

    If `model` is "", every vector is empty.
    """
    if not model:
        return lambda _: np.zeros(0, np.int8)
    encode_windows = load_token_encoder(model)

    def embed_text(text: str) -> NDArray[np.int8]:
        mean_vector = next(encode_windows(text)).vectors.mean(axis=0)
        return np.asarray(np.round(mean_vector / np.abs(mean_vector).max() * 127), np.int8)

    return embed_text


def is_model_local(model: str) -> bool:
    """Return whether `model` can be loaded without a download."""
    from huggingface_hub import try_to_load_from_cache

    try:
        names = _TOKENIZER_FILENAME, _WEIGHTS_FILENAME
        return Path(model).is_dir() or all(
            isinstance(try_to_load_from_cache(model, name), str) for name in names
        )
    except ValueError:
        # It is neither a directory nor a repository's name.
        return False


def _resolve_model_file(model: str, name: str) -> str:
    if Path(model).is_dir():
        return str(Path(model, name))
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # Prefer the cached file: the vectors of stored versions were computed with it.
    cached_path = try_to_load_from_cache(model, name)
    return cached_path if isinstance(cached_path, str) else hf_hub_download(model, name)

"""Runs llama.cpp's server inside this process."""

import os
import threading

import gguf
import xllamacpp

from core.errors import SetupError
from shotcaller.local_backend.model_download import resolve_gguf_file

# One slot for live requests and one for the optimizer, each with a separate context. With a shared
# context, a long prompt in one slot would make the other fail.
_SLOT_COUNT = 2
_MAX_CONTEXT_TOKENS = 8192
_PROMPT_CACHE_MIB = 1024


def run_server(model: str, host: str, port: int, api_key: str) -> None:
    """Serve `model` until the process is stopped."""
    path = resolve_gguf_file(model)
    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.model_alias = {model}
    params.hostnames, params.port, params.api_keys = [host], port, [api_key]
    params.n_parallel, params.kv_unified = _SLOT_COUNT, False
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.ui = params.endpoint_slots = False
    params.verbosity = 1
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = min(core_count or 1, 16)
    try:
        params.n_ctx = _SLOT_COUNT * min(_read_context_length(str(path)), _MAX_CONTEXT_TOKENS)
        server = xllamacpp.Server(params)  # noqa: F841 - it runs while referenced
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"llama.cpp cannot load {path}: {error}") from None
    threading.Event().wait()


def _read_context_length(path: str) -> int:
    """Return the context length in tokens that the model was trained with."""
    fields = gguf.GGUFReader(path).fields
    lengths = (
        field.contents() for name, field in fields.items() if name.endswith(".context_length")
    )
    return int(next(lengths, _MAX_CONTEXT_TOKENS))

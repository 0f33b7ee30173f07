"""Resolves a model name to a local GGUF file, downloading and converting it if necessary."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub as hub

from core.errors import SetupError
from core.text.normalization import compute_digest
from shotcaller.local_backend.gguf_conversion import check_convertible, convert_to_gguf

_PREFERRED_QUANTIZATIONS = ("q4_k_m", "q8_0")
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")

logger = logging.getLogger(__name__)


def resolve_gguf_file(name: str) -> Path:
    """Return the path of the GGUF file for `name`.

    `name` is a file, a directory, a Hugging Face repository, or `owner/repository/file.gguf`.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        try:
            path = _download_model(name)
        except (OSError, ValueError, hub.errors.HfHubHTTPError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise SetupError(
                f"{name} is not a local file, and cannot be downloaded: {cause}"
            ) from None
    if path.is_file():
        return path
    if any(path.glob("model*.safetensors")):
        return _convert_with_cache(path)
    return path / _select_gguf_file(name, [file.name for file in path.glob("*.gguf")])


def _download_model(name: str) -> Path:
    """Download `name`, and return its GGUF file or its checkpoint directory."""
    *repository_parts, file_name = name.split("/", 2) if name.count("/") > 1 else (name, "")
    repository = "/".join(repository_parts)
    logger.info("Fetching %s", name)

    def download_files(*patterns: str) -> Path:
        return Path(str(hub.snapshot_download(repository, allow_patterns=list(patterns))))

    if not file_name:
        # Download the configuration first, to check convertibility before fetching the weights.
        model_directory = download_files("*.json", "*.jinja")
        files = _list_repository_files(repository, model_directory)
        if not any(file.endswith(".gguf") for file in files):
            check_convertible(model_directory)
            return download_files("*.json", "*.jinja", "model*.safetensors")
        file_name = _select_gguf_file(name, [file for file in files if file.endswith(".gguf")])
    file = download_files(_SHARD_SUFFIX.sub("-*", file_name)) / file_name
    if not file.exists():
        raise SetupError(f"{repository} has no file {file_name}.")
    return file


def _list_repository_files(repository: str, cache_directory: Path) -> list[str]:
    try:
        return hub.list_repo_files(repository)
    except Exception:
        # When offline, use the files downloaded earlier. The exception type depends on the HTTP
        # library that huggingface_hub uses.
        return [str(file.relative_to(cache_directory)) for file in cache_directory.rglob("*")]


def _select_gguf_file(name: str, files: Sequence[str]) -> str:
    """Return the file with the most preferred quantization, ignoring multimodal projectors."""
    model_files = sorted(file for file in files if "mmproj" not in file.lower())
    if not model_files:
        raise SetupError(f"{name} has neither a GGUF file nor safetensors weights.")
    for quantization in _PREFERRED_QUANTIZATIONS:
        for file in model_files:
            if quantization in file.lower():
                return file
    return model_files[0]


def _convert_with_cache(model_directory: Path) -> Path:
    """Return the checkpoint's GGUF conversion, cached by file paths and modification times."""
    check_convertible(model_directory)
    files = sorted(file for file in model_directory.iterdir() if file.is_file())
    fingerprint = [(str(file.resolve()), file.stat().st_mtime_ns) for file in files]
    output_path = (
        hub.cached_assets_path("shotcaller") / f"{compute_digest(repr(fingerprint).encode())}.gguf"
    )
    if not output_path.exists():
        logger.info("Converting the model for llama.cpp")
        convert_to_gguf(model_directory, output_path)
    return output_path

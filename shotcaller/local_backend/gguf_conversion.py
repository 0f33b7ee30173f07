"""Converts a Llama-architecture safetensors checkpoint to a GGUF file, without PyTorch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 - registers bfloat16 with NumPy
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from core.errors import SetupError

Q8 = gguf.GGMLQuantizationType.Q8_0
_USE_GGUF_HINT = "Name a GGUF file or repository instead, or run the model in vLLM."


def check_convertible(model_directory: Path) -> None:
    """Raise `SetupError` if the model would not convert correctly.

    This reads no weights, so it can run before they are downloaded.
    """
    config = _read_json(model_directory, "config.json")
    if config.get("model_type") != "llama" or config.get("quantization_config"):
        raise SetupError(
            f"Only unquantized Llama-architecture models can be converted. {_USE_GGUF_HINT}"
        )
    _compute_rope_factors(config)
    _detect_pre_tokenizer(_read_json(model_directory, "tokenizer.json"))


def convert_to_gguf(model_directory: Path, output_path: Path) -> None:
    """Write the checkpoint to `output_path` with 8-bit weights, using an atomic rename."""
    config = _read_json(model_directory, "config.json")
    partial_path = output_path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial_path, "llama", use_temp_file=True)
    _add_dimensions(writer, config)
    _add_vocabulary(writer, model_directory, config["vocab_size"])
    for name, weights in _iter_tensors(model_directory, config):
        if weights.ndim == 2 and weights.shape[1] % gguf.GGML_QUANT_SIZES[Q8][0] == 0:
            writer.add_tensor(name, gguf.quantize(weights, Q8), raw_dtype=Q8)
        else:
            writer.add_tensor(name, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.replace(output_path)


def _read_json(model_directory: Path, name: str) -> Any:
    if not (model_directory / name).exists():
        raise SetupError(f"The model has no {name}. {_USE_GGUF_HINT}")
    return json.loads((model_directory / name).read_bytes())


def _get_head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _get_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    parameters = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10_000), **parameters}


def _compute_rope_factors(config: dict[str, Any]) -> NDArray[np.float32] | None:
    """Return Llama 3's scaling factor for each RoPE frequency, or None without scaling.

    Low frequencies are scaled fully, and high frequencies not at all.
    """
    rope = _get_rope_parameters(config)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return None
    if rope_type != "llama3":
        raise SetupError(
            f"Position scaling of type {rope_type!r} cannot be converted. {_USE_GGUF_HINT}"
        )
    head_size = _get_head_size(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    rotation_counts = rope["original_max_position_embeddings"] / wavelengths
    unscaled_fraction = np.interp(
        rotation_counts, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1]
    )
    return np.asarray(
        1 / (unscaled_fraction + (1 - unscaled_fraction) / rope["factor"]), dtype=np.float32
    )


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    writer.add_key_length(_get_head_size(config))
    writer.add_value_length(_get_head_size(config))
    writer.add_rope_dimension_count(_get_head_size(config))
    writer.add_rope_freq_base(float(_get_rope_parameters(config)["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _detect_pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    """Return llama.cpp's name for the way `tokenizer` splits text before BPE merges."""
    pre_tokenizer = tokenizer.get("pre_tokenizer") or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    step_types = [step.get("type") for step in steps]
    if tokenizer["model"]["type"] == "BPE":
        if step_types == ["Digits", "ByteLevel"]:
            return "smollm"
        if step_types == ["ByteLevel"]:
            return "gpt-2"
        if step_types == ["Split", "ByteLevel"] and r"\p{N}{1,3}" in steps[0]["pattern"].get(
            "Regex", ""
        ):
            return "llama-bpe"
    raise SetupError(f"This model's tokenizer cannot be converted. {_USE_GGUF_HINT}")


def _add_vocabulary(writer: gguf.GGUFWriter, model_directory: Path, vocabulary_size: int) -> None:
    tokenizer = _read_json(model_directory, "tokenizer.json")
    tokens = [f"[PAD{token_id}]" for token_id in range(vocabulary_size)]
    token_types = [gguf.TokenType.UNUSED] * vocabulary_size
    for text, token_id in tokenizer["model"]["vocab"].items():
        tokens[token_id], token_types[token_id] = text, gguf.TokenType.NORMAL
    for added_token in tokenizer["added_tokens"]:
        token_type = (
            gguf.TokenType.CONTROL if added_token["special"] else gguf.TokenType.USER_DEFINED
        )
        tokens[added_token["id"]], token_types[added_token["id"]] = (
            added_token["content"],
            token_type,
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_detect_pre_tokenizer(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    gguf.SpecialVocab(model_directory, load_merges=True).add_to_gguf(writer, quiet=True)


def _iter_tensors(
    model_directory: Path, config: dict[str, Any]
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Yield each tensor with its GGUF name, in llama.cpp's layout."""
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    if (factors := _compute_rope_factors(config)) is not None:
        yield "rope_freqs.weight", factors
    for shard in sorted(model_directory.glob("model*.safetensors")):
        with safe_open(shard, "numpy") as tensors:
            for source_name in tensors.keys():  # noqa: SIM118 - not a mapping
                if source_name.endswith("inv_freq"):
                    continue
                name = name_map.get_name(source_name, try_suffixes=(".weight", ".bias"))
                if name is None:
                    raise SetupError(
                        f"The tensor {source_name} cannot be converted. {_USE_GGUF_HINT}"
                    )
                weights = tensors.get_tensor(source_name).astype(np.float32)
                if ".attn_q." in name or ".attn_k." in name:
                    # RoPE in llama.cpp pairs adjacent rows of a head, whereas transformers pairs
                    # rows from its two halves.
                    halves = weights.reshape(-1, 2, _get_head_size(config) // 2, *weights.shape[1:])
                    weights = halves.swapaxes(1, 2).reshape(weights.shape)
                yield name, weights

"""Loads a model for `divgen generate`, without running any code that it ships."""

from pathlib import Path
from typing import Any

import torch
import transformers

from divgen_fairseq.errors import InputError
from divgen_fairseq.integrations.transformers.prepacking import prepack_linear_layers

_MAX_PREPACKED_PARAMETER_COUNT = 10**9  # prepacking doubles the memory of the weights


def load_model(name: str, device_name: str | None) -> tuple[Any, Any]:
    """Return a model that can generate, and its tokenizer, or its processor if it is Whisper.

    Args:
        name: A Hugging Face model id or a local directory.
        device_name: A torch device. By default, the accelerator if there is one. A CPU computes in fp32.

    Raises:
        InputError: The model or the device is not available.
    """
    device = _select_device(device_name)
    if Path(name).is_file():
        raise InputError(
            f"{name} is a file. Pass a model's directory, or use fairseq-interactive for a checkpoint."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if Path(name, "generation_config.json").is_file():  # the model would ignore an invalid file
            transformers.GenerationConfig.from_pretrained(name)
        model_class, processor_class = _select_classes(config)
        processor = processor_class.from_pretrained(name, trust_remote_code=False)
        dtype = torch.float32 if device.type == "cpu" else "auto"
        model, report = model_class.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The hub, json, safetensors and tokenizers all raise different types.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} requires its own code, which this command never runs. Load it in Python, and call "
                "divgen_fairseq.integrations.transformers.generate."
            ) from error
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InputError(
            f"cannot load {name}: {reason}. Pass a Hugging Face model id, such as google-t5/t5-small, or a "
            "directory that save_pretrained wrote."
        ) from error
    # transformers would use random weights, or a tokenizer of only special tokens.
    if missing_keys := report["missing_keys"]:
        raise InputError(
            f"{name} lacks the weight {min(missing_keys)}. Pass a model that was trained to generate."
        )
    tokenizer = getattr(processor, "tokenizer", processor)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{name} has no tokenizer files. Add them with tokenizer.save_pretrained.")
    if device.type == "cpu" and model.num_parameters() <= _MAX_PREPACKED_PARAMETER_COUNT:
        prepack_linear_layers(model)
    return model.to(device), processor


def _select_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        tensor = torch.zeros(1, device=name)
        tensor.item()  # fails on the meta device, which has no data
        return tensor.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} is not available. Pass cpu, or a GPU such as cuda:0.") from error


def _select_classes(config: Any) -> tuple[Any, Any]:
    """Return the auto classes of the model and of its tokenizer or processor."""
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq, transformers.AutoProcessor
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder:
        return transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    raise InputError(
        f"{config.name_or_path} has the model type {config.model_type}, which is not supported. Pass an "
        "encoder-decoder or decoder-only text model, or Whisper."
    )

"""Converts a GPT-2 or OpenAI GPT checkpoint of `transformers` to the parameters of `GptDecoder`."""

from typing import Any, NamedTuple

import torch
from fairseq.data import Dictionary
from torch import Tensor

from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.pretrained import build_id_to_token, import_transformers, load_tokenizer_json

# From the module names of `transformers` to those of `JointLayer` and `GptDecoder`.
_LAYER_MODULE_NAMES = {
    "attn.c_attn": "in_proj",
    "attn.c_proj": "out_proj",
    "ln_1": "self_attn_layer_norm",
    "mlp.c_fc": "fc1",
    "mlp.c_proj": "fc2",
    "ln_2": "final_layer_norm",
}
_DECODER_MODULE_NAMES = {
    **dict.fromkeys(("wte", "tokens_embed"), "embed_tokens"),
    **dict.fromkeys(("wpe", "positions_embed"), "embed_positions"),
    "ln_f": "layer_norm",
}
# The config values that `GptDecoder` implements, by model type. The first value is the default.
_COMMON_SUPPORTED_VALUES = {"layer_norm_epsilon": (1e-5,), "tie_word_embeddings": (True,)}
_SUPPORTED_VALUES: dict[str, dict[str, tuple]] = {
    "openai-gpt": {"afn": ("gelu",), **_COMMON_SUPPORTED_VALUES},
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
        **_COMMON_SUPPORTED_VALUES,
    },
}
_NEW_EMBEDDING_STD = 0.02


class GptShape(NamedTuple):
    """The architecture of a pretrained model, which lets a checkpoint load without that model's files.

    Checkpoints store it as `pretrained_shape`, with the field names as keys.
    """

    layers: int  # number of layers
    width: int  # hidden size
    inner_width: int  # feed-forward dimension
    heads: int  # number of attention heads
    positions: int  # number of position embeddings
    norm_first: bool  # pre-norm as in GPT-2, or post-norm as in OpenAI GPT


def load_pretrained_weights(model_name: str, dictionary: Dictionary) -> tuple[GptShape, dict[str, Tensor]]:
    """Load a pretrained model.

    Args:
        model_name: The value of `--pretrained`: a hub id or a directory.
        dictionary: The task's dictionary, which must contain every token of the model.

    Returns:
        The model's architecture, and its weights by the parameter names of `GptDecoder`, with the token
        embeddings in the order of `dictionary`.
    """
    with import_transformers(model_name) as transformers:
        config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        _validate_config(model_name, config)
        model, loading_info = transformers.AutoModel.from_pretrained(
            model_name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing_keys := sorted(loading_info["missing_keys"]):  # transformers would initialize them randomly
        raise InputError(
            f"--pretrained {model_name} is missing the weight {missing_keys[0]}. Download or copy it again."
        )

    weights = {}
    for key, parameter in model.named_parameters():
        module_name, parameter_name = key.rsplit(".", 1)
        if module_name in _DECODER_MODULE_NAMES:
            weights[f"{_DECODER_MODULE_NAMES[module_name]}.{parameter_name}"] = parameter.detach().clone()
        else:  # the `Conv1D` of transformers stores the transpose of an `nn.Linear` weight
            _, layer_index, submodule_name = module_name.split(".", 2)
            new_key = f"layers.{layer_index}.{_LAYER_MODULE_NAMES[submodule_name]}.{parameter_name}"
            weights[new_key] = parameter.detach().t().clone(memory_format=torch.contiguous_format)
    weights["embed_tokens.weight"] = _reorder_embeddings(
        weights["embed_tokens.weight"], dictionary, model_name, getattr(config, "eos_token_id", None)
    )
    shape = GptShape(
        layers=config.n_layer,
        width=config.n_embd,
        inner_width=len(weights["layers.0.fc1.weight"]),
        heads=config.n_head,
        positions=config.n_positions,
        norm_first=config.model_type == "gpt2",
    )
    return shape, weights


def _validate_config(model_name: str, config: Any) -> None:
    hint = "Use a model such as openai-community/openai-gpt or distilbert/distilgpt2."
    if config.model_type not in _SUPPORTED_VALUES:
        raise InputError(
            f"--pretrained {model_name} is a {config.model_type}, not a GPT-2 or OpenAI GPT. {hint}"
        )
    for name, supported_values in _SUPPORTED_VALUES[config.model_type].items():
        if (value := getattr(config, name, supported_values[0])) not in supported_values:
            raise InputError(
                f"--pretrained {model_name} has {name} {value}, but {supported_values[0]} is required. {hint}"
            )


def _reorder_embeddings(
    weight: Tensor, dictionary: Dictionary, model_name: str, eos_token_id: int | None
) -> Tensor:
    """Return the rows of `weight` in the order of `dictionary`, with new rows for tokens that it adds."""
    pretrained_ids = {
        token: token_id
        for token_id, token in build_id_to_token(load_tokenizer_json(model_name)).items()
        if token_id < len(weight)
    }
    if not pretrained_ids.keys() <= dictionary.indices.keys():
        raise InputError(
            f"the data was not encoded with the tokenizer of --pretrained {model_name}. "
            "Pass the same --pretrained to divgen prepare."
        )
    if isinstance(eos_token_id, int) and eos_token_id < len(weight):  # GPT-2's <|endoftext|>
        pretrained_ids[dictionary.eos_word] = eos_token_id
    source_indices = torch.tensor([pretrained_ids.get(token, -1) for token in dictionary.symbols])
    new_weight = weight[source_indices]
    # Center new rows on the mean: GPT-2's logits are far below 0, so a row near 0 would get probability 1.
    is_new = source_indices < 0
    new_weight[is_new] = weight.mean(0) + _NEW_EMBEDDING_STD * torch.randn(int(is_new.sum()), weight.size(1))
    return new_weight

"""Patches for `speech_to_text` and its `from_pretrained` interface."""

from typing import Any

import torch
from fairseq.data.audio.audio_utils import get_features_or_waveform
from fairseq.data.audio.feature_transforms import CompositeAudioFeatureTransform
from fairseq.data.audio.feature_transforms.utterance_cmvn import UtteranceCMVN
from fairseq.models.speech_to_text.hub_interface import S2THubInterface
from fairseq.tasks.speech_to_text import SpeechToTextTask

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.errors import InputError


def _build_filterbank_input(get_model_input: Any, task: SpeechToTextTask, audio: Any) -> dict[str, Any]:
    """Read a file for a model that takes filterbank features. Upstream's `predict` crashes for those."""
    data_config = task.data_cfg
    input_type = data_config.hub.get("input_type", "fbank80")
    if data_config.use_audio_input or not input_type.startswith("fbank80"):
        return get_model_input(task, audio)
    if torch.is_tensor(audio):
        raise InputError("this model takes filterbank features. Pass the path of a .wav, .flac or .npy file.")
    features = get_features_or_waveform(str(audio))
    if input_type == "fbank80_w_utt_cmvn":
        transform = UtteranceCMVN()
    else:
        transform_config = data_config.get_feature_transforms("interactive", is_train=False)
        transform = CompositeAudioFeatureTransform.from_config_dict(transform_config)
    features = torch.from_numpy(transform(features) if transform else features).float()
    return {"net_input": {"src_tokens": features[None], "src_lengths": torch.tensor([len(features)])}}


def _build_inference_dataset(build_dataset: Any, task: SpeechToTextTask, *args: Any, **kwargs: Any) -> Any:
    """Reject input without a target language if the model needs one. Upstream fails an assertion."""
    if task.data_cfg.prepend_tgt_lang_tag or task.data_cfg.prepend_bos_and_append_tgt_lang_tag:
        raise InputError(
            "this model needs a target language tag, which fairseq-interactive cannot pass. Use "
            "fairseq-generate, or predict(path, tgt_lang=...) after from_pretrained."
        )
    return build_dataset(task, *args, **kwargs)


def install_patches() -> None:
    wrap_attribute(S2THubInterface, "get_model_input", _build_filterbank_input)
    S2THubInterface.get_model_input = staticmethod(S2THubInterface.get_model_input)  # already bound
    wrap_attribute(SpeechToTextTask, "build_dataset_for_inference", _build_inference_dataset)

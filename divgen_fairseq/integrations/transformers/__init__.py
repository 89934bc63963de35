"""The plugin's methods for transformers models. This package does not import fairseq."""

from divgen_fairseq.integrations.transformers.generation import generate
from divgen_fairseq.integrations.transformers.logits_processor import RepeatControlLogitsProcessor
from divgen_fairseq.integrations.transformers.trainer import ITFTrainerMixin, build_itf_loss

__all__ = ["ITFTrainerMixin", "RepeatControlLogitsProcessor", "build_itf_loss", "generate"]

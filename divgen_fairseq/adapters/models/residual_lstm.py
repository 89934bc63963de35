"""The dialogue models of Nakamura et al. (2018): a residual LSTM, with attention, and with a memory network.

This module adapts `layers.lstm` to fairseq's encoder, decoder and model interfaces.
"""

from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from fairseq.data import Dictionary
from fairseq.models import FairseqEncoder, register_model
from fairseq.models.transformer import Embedding
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.adapters.models.base import (
    DivgenDecoder,
    DivgenModel,
    DivgenModelConfig,
    convert_to_namespace,
    get_config_defaults,
    register_architecture,
    set_defaults,
)
from divgen_fairseq.adapters.models.fairseq_transformer import get_dropout_rate
from divgen_fairseq.adapters.options import check_number
from divgen_fairseq.decoding.incremental.lstm import IncrementalLSTMDecoder, PrepackedLSTMDecoder
from divgen_fairseq.errors import InputError
from divgen_fairseq.layers.lstm import LSTMDecoder, LSTMEncoder, MemoryNetwork


@dataclass
class ResidualLSTMConfig(DivgenModelConfig):
    decoder_embed_dim: int = field(
        default=256, metadata={"help": "size of the embeddings and hidden states (default: 256)"}
    )
    encoder_layers: int = field(
        default=4, metadata={"help": "number of bidirectional encoder layers (default: 4)"}
    )
    decoder_layers: int = field(default=4, metadata={"help": "number of decoder layers (default: 4)"})
    dropout: float = field(
        default=0.1, metadata={"help": "dropout on the embeddings and residual branches (default: 0.1)"}
    )


@dataclass
class MemN2NConfig(ResidualLSTMConfig):
    memory_turns: int = field(default=8, metadata={"help": "number of earlier turns in memory (default: 8)"})
    memory_hops: int = field(
        default=3, metadata={"help": "number of attention hops over the memory (default: 3)"}
    )


class ResidualLSTMEncoder(FairseqEncoder):
    """An `LSTMEncoder`, followed by a `MemoryNetwork` if `args.memory_turns` is positive.

    Args:
        args: The model's configuration.
        dictionary: The source dictionary.
        embedding: The source token embedding.
    """

    def __init__(self, args: Namespace, dictionary: Dictionary, embedding: nn.Embedding) -> None:
        super().__init__(dictionary)
        self.max_source_positions = args.max_source_positions
        self.returns_states = args.lstm_attention
        self.embed_tokens = embedding
        self.dropout = FairseqDropout(args.dropout, "ResidualLSTMEncoder")
        self.lstm = LSTMEncoder(embedding.embedding_dim, args.encoder_layers)
        self.memory = None
        if args.memory_turns:
            self.memory = MemoryNetwork(embedding.embedding_dim, args.memory_turns, args.memory_hops)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        history: Tensor | None = None,
        **unused: Any,
    ) -> dict:
        """Also accept `history` [batch_size, turn_count, turn_length], with the most recent turn last."""
        dropout_rate = get_dropout_rate(self.dropout)
        output = self.lstm(self.embed_tokens, src_tokens, dropout_rate, self.returns_states)
        if self.memory is not None:
            if history is None:  # as with --history-turns 0
                history = src_tokens.new_full((len(src_tokens), 1, 1), self.dictionary.pad())
            summary = self.memory(self.embed_tokens, history, output.summary, dropout_rate)
            output = output._replace(summary=summary)
        return {"lstm_output": output}

    def reorder_encoder_out(self, encoder_out: dict, new_order: Tensor) -> dict:
        return {"lstm_output": encoder_out["lstm_output"].select_sentences(new_order)}

    def max_positions(self) -> int:
        return self.max_source_positions


class ResidualLSTMDecoder(DivgenDecoder):
    """An `LSTMDecoder` with an output projection that is tied to the embedding.

    Args:
        args: The model's configuration.
        dictionary: The target dictionary.
        embedding: The target token embedding.
    """

    def __init__(self, args: Namespace, dictionary: Dictionary, embedding: nn.Embedding) -> None:
        super().__init__(dictionary)
        self.max_target_positions = args.max_target_positions
        self.embed_tokens = embedding
        self.dropout = FairseqDropout(args.dropout, "ResidualLSTMDecoder")
        self.lstm = LSTMDecoder(embedding.embedding_dim, args.decoder_layers, args.lstm_attention)
        self.output_projection = nn.Linear(embedding.embedding_dim, len(dictionary))
        self.output_projection.weight = embedding.weight
        nn.init.zeros_(self.output_projection.bias)

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict,
        incremental_state: dict | None = None,
        **unused: Any,
    ) -> tuple[Tensor, dict]:
        encoder_output, dropout_rate = encoder_out["lstm_output"], get_dropout_rate(self.dropout)
        if incremental_state is None:
            features = self.lstm(self.embed_tokens, prev_output_tokens, encoder_output, dropout_rate)
            return features, {"attn": None}
        state = self.get_incremental_state(incremental_state, "state")
        if state is None:
            state = self.lstm.compute_initial_state(encoder_output)
        # Each of fairseq's hypotheses is treated as a sentence with a beam size of 1.
        features, state = self.lstm.decode_step(
            self.embed_tokens, prev_output_tokens[:, -1:], state, encoder_output, dropout_rate
        )
        self.set_incremental_state(incremental_state, "state", state)
        return features, {"attn": None}

    def reorder_incremental_state(self, incremental_state: dict, new_order: Tensor) -> None:
        if state := self.get_incremental_state(incremental_state, "state"):
            self.set_incremental_state(incremental_state, "state", state.select_beams(new_order, new_order))


@register_model("residual_lstm")
class ResidualLSTMModel(DivgenModel):
    """The sequence-to-sequence model, with or without attention."""

    config_class: type = ResidualLSTMConfig

    @classmethod
    def build_model(cls, args: Any, task: Any) -> "ResidualLSTMModel":
        args = convert_to_namespace(args)
        cls._complete_config(args, task)
        source_dictionary, target_dictionary = task.source_dictionary, task.target_dictionary
        hidden_size = args.decoder_embed_dim
        source_embedding = target_embedding = Embedding(
            len(target_dictionary), hidden_size, target_dictionary.pad()
        )
        if source_dictionary != target_dictionary:
            source_embedding = Embedding(len(source_dictionary), hidden_size, source_dictionary.pad())
        model = cls(
            ResidualLSTMEncoder(args, source_dictionary, source_embedding),
            ResidualLSTMDecoder(args, target_dictionary, target_embedding),
        )
        model.dialogue_needs = DialogueNeeds(history=args.memory_turns)
        model.finish_building(args, task, hidden_size)
        return model

    @classmethod
    def _complete_config(cls, args: Namespace, task: Any) -> None:
        """Set the missing attributes of `args` and validate it."""
        set_residual_lstm_defaults(args)
        check_number("--dropout", args.dropout, below=1)
        check_number("--encoder-layers", args.encoder_layers, at_least=1)
        check_number("--decoder-layers", args.decoder_layers, at_least=1)
        if check_number("--decoder-embed-dim", args.decoder_embed_dim, at_least=2) % 2:
            raise InputError(
                "--decoder-embed-dim must be even, since each direction of the encoder has half of it, "
                f"but is {args.decoder_embed_dim}"
            )

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor,
        prev_output_tokens: Tensor,
        history: Tensor | None = None,
        features_only: bool = False,
    ) -> tuple[Tensor, dict]:
        """Also accept `history` [batch_size, turn_count, turn_length], with the most recent turn last."""
        with self.make_autocast_context():
            encoder_out = self.encoder(src_tokens, history=history)
            return self.decoder(prev_output_tokens, encoder_out, features_only=features_only)

    def build_inference_model(self) -> "InferenceLSTM":
        """Return the `InferenceModel` for fast decoding."""
        return InferenceLSTM(self)


@register_model("memn2n_lstm")
class MemN2NModel(ResidualLSTMModel):
    """The residual LSTM with a memory network over the earlier turns of the dialogue."""

    config_class = MemN2NConfig

    @classmethod
    def _complete_config(cls, args: Namespace, task: Any) -> None:
        if not hasattr(task.cfg, "history_turns"):
            raise InputError(
                "--arch memn2n_lstm needs the earlier turns of a dialogue. "
                "Use --task divgen_dialogue with a data directory from `divgen prepare dialogue`."
            )
        set_memn2n_lstm_defaults(args)
        check_number("--memory-turns", args.memory_turns, at_least=1)
        check_number("--memory-hops", args.memory_hops, at_least=1)
        super()._complete_config(args, task)


class InferenceLSTM:
    """An `InferenceModel` that decodes with a prepacked copy of the decoder's weights.

    Args:
        model: The model to decode with.
    """

    def __init__(self, model: ResidualLSTMModel) -> None:
        self.model, decoder = model, model.decoder
        self._decoder = PrepackedLSTMDecoder(decoder.embed_tokens, decoder.lstm, decoder.output_projection)

    def start_decoding(self, net_input: dict[str, Tensor], beam_size: int) -> IncrementalLSTMDecoder:
        return IncrementalLSTMDecoder(self._decoder, self.model.encoder(**net_input)["lstm_output"])

    def compute_features(
        self, net_input: dict[str, Tensor], batch_indices: Tensor, prev_output_tokens: Tensor
    ) -> Tensor:
        encoder_out = self.model.encoder.reorder_encoder_out(self.model.encoder(**net_input), batch_indices)
        return self.model.decoder.extract_features(prev_output_tokens, encoder_out)[0]


@register_architecture("residual_lstm", "residual_lstm")
def set_residual_lstm_defaults(args: Namespace) -> None:
    set_defaults(args, **get_config_defaults(ResidualLSTMConfig), lstm_attention=False, memory_turns=0)
    set_defaults(args, max_source_positions=1024, max_target_positions=1024)


@register_architecture("residual_lstm", "residual_lstm_attention")
def set_residual_lstm_attention_defaults(args: Namespace) -> None:
    set_defaults(args, lstm_attention=True)
    set_residual_lstm_defaults(args)


@register_architecture("memn2n_lstm", "memn2n_lstm")
def set_memn2n_lstm_defaults(args: Namespace) -> None:
    set_defaults(args, **get_config_defaults(MemN2NConfig))
    set_residual_lstm_defaults(args)

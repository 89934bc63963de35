"""`divgen_dialogue`: response generation on prepared dialogues, with the plugin's search."""

import io
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Optional

import torch
from fairseq import utils
from fairseq.data import LanguagePairDataset
from fairseq.tasks import register_task
from omegaconf import II, DictConfig

from divgen_fairseq.adapters.data.dialogue_dataset import DialogueDataset
from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.adapters.data.dictionaries import TextDictionary
from divgen_fairseq.adapters.generation.config import DialogueDecodingConfig, needs_earlier_responses
from divgen_fairseq.adapters.generation.task_format import TaskFormat, build_vocabulary_cache
from divgen_fairseq.adapters.options import check_number
from divgen_fairseq.adapters.tasks.base import DecodingTask
from divgen_fairseq.adapters.tasks.chat import ChatSession, GeneratedResponseStore, add_persona
from divgen_fairseq.adapters.tasks.validation import ValidationConfig
from divgen_fairseq.datasets.layout import MANIFEST_FILE_NAME, DialogueLayout
from divgen_fairseq.decoding.processors.context import VocabularyCache
from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.subwords import SubwordModel

logger = logging.getLogger(__name__)

# Key in a checkpoint's task state: the manifest, dictionary and subword model by file name, as byte tensors.
_VOCABULARY_KEY = "divgen_vocabulary"


@dataclass
class DivgenDialogueConfig(ValidationConfig, DialogueDecodingConfig):
    data: Optional[str] = field(
        default=None,
        metadata={
            "help": "a directory from divgen prepare dialogue or personachat, or a colon-separated list, of "
            "which training uses one per epoch. fairseq-interactive accepts any directory, such as '.'"
        },
    )
    history_turns: Optional[int] = field(
        default=None,
        metadata={"help": "decode with at most this many turns before the context (default: no limit)"},
    )
    persona: Optional[str] = field(
        default=None,
        metadata={"help": "for fairseq-interactive: the model's persona, sentences separated by |"},
    )
    max_source_positions: int = field(default=1024, metadata={"help": "maximum tokens in a context"})
    max_target_positions: int = field(default=1024, metadata={"help": "maximum tokens in a response"})
    eval_bleu_args: Optional[str] = field(
        default="{}", metadata={"help": 'search options for --eval-metrics, as JSON: {"beam": 1}'}
    )
    train_subset: str = II("dataset.train_subset")


def validate_dialogue_config(cfg: DivgenDialogueConfig) -> None:
    """Raise `InputError` for an invalid `--history-turns`.

    Args:
        cfg: The task's configuration. Its decoding options are validated separately.
    """
    check_number("--history-turns", cfg.history_turns or 0)


@register_task("divgen_dialogue", dataclass=DivgenDialogueConfig)
class DivgenDialogueTask(DecodingTask):
    cfg: DivgenDialogueConfig

    def __init__(self, cfg: DivgenDialogueConfig) -> None:
        super().__init__(cfg)
        validate_dialogue_config(cfg)
        self._layouts = [DialogueLayout(Path(path)) for path in utils.split_paths(cfg.data or "")]
        self.layout = self._layouts[0]
        self._input_spec = DialogueNeeds()
        self._chat: ChatSession | None = None
        self._response_store: ChatSession | GeneratedResponseStore | None = None

    @classmethod
    def setup_task(cls, cfg: DivgenDialogueConfig, **kwargs: Any) -> "DivgenDialogueTask":
        return cls(cfg)

    @cached_property
    def source_dictionary(self) -> TextDictionary:
        """The dictionary, loaded lazily because `load_state_dict` may supply it from a checkpoint."""
        return TextDictionary.from_layout(self.layout)

    @property
    def target_dictionary(self) -> TextDictionary:
        return self.source_dictionary

    @property
    def manifest(self) -> dict[str, Any]:
        return self.source_dictionary.manifest

    @property
    def subwords(self) -> SubwordModel:
        return self.source_dictionary.subwords

    def state_dict(self) -> dict[str, Any]:
        files = self.source_dictionary.files
        tensors = {name: torch.frombuffer(bytearray(files[name]), dtype=torch.uint8) for name in files}
        return {**super().state_dict(), _VOCABULARY_KEY: tensors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(
            {name: value for name, value in state_dict.items() if name != _VOCABULARY_KEY}
        )
        has_dictionary = "source_dictionary" in vars(self) or (self.layout.root / MANIFEST_FILE_NAME).exists()
        if _VOCABULARY_KEY in state_dict and not has_dictionary:
            files = {name: data.numpy().tobytes() for name, data in state_dict[_VOCABULARY_KEY].items()}
            self.source_dictionary = TextDictionary.from_files(files)

    def max_positions(self) -> tuple[int, int]:
        return self.cfg.max_source_positions, self.cfg.max_target_positions

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        input_spec = DialogueNeeds.merge_needs([self._input_spec, DialogueNeeds.from_model(model)])
        limit = input_spec.history if self.cfg.history_turns is None else self.cfg.history_turns
        self._input_spec = input_spec._replace(history=min(input_spec.history, limit))
        return model

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any) -> None:
        if self.cfg.persona:
            raise InputError(
                "--persona cannot override the personas of a prepared dataset. "
                "Remove the flag, or use fairseq-interactive."
            )
        is_training = (
            split == self.cfg.train_subset and "task_cfg" not in kwargs
        )  # only decoding passes task_cfg
        if is_training and self.cfg.history_turns is not None:
            raise InputError(
                "--history-turns is for decoding: the trained model would later receive more turns than it "
                "saw in training. Use the model's flag, such as --memory-turns."
            )
        layout = self._layouts[(epoch - 1) % len(self._layouts) if is_training else 0]
        # Symbols that were appended after preparation occur in no example.
        symbol_count = layout.read_manifest()["dictionary_size"]
        if layout.read_symbols()[:symbol_count] != self.source_dictionary.symbols[:symbol_count]:
            raise InputError(
                f"{layout.root} has a different dictionary than {self.layout.root}. "
                "Prepare it with --vocabulary-from."
            )
        self.datasets[split] = DialogueDataset(layout, split, self._input_spec, is_training)
        logger.info(f"{layout.root} {split}: {len(self.datasets[split]):,} pairs")

    @cached_property
    def _vocabulary(self) -> VocabularyCache:
        return build_vocabulary_cache(self.source_dictionary, self.target_dictionary, joined=False)

    def get_format(self) -> TaskFormat:
        return TaskFormat(self._vocabulary)

    def build_bpe(self, args: Any) -> None:
        """Ignore `--bpe`, because the dictionary applies its subword model."""
        # Without a --post-process value, fairseq-generate would compute its closing BLEU on subwords.
        root_cfg = self.cfg._get_parent() if isinstance(self.cfg, DictConfig) else None
        if root_cfg is not None and "common_eval" in root_cfg:
            root_cfg.common_eval.post_process = "none"

    def get_interactive_tokens_and_lengths(
        self, lines: list[str], encode_fn: Callable
    ) -> tuple[ChatSession, None]:
        def encode(text: str) -> list[int]:
            return self.source_dictionary.encode_line(encode_fn(text), add_if_not_exist=False).tolist()

        if self._chat is None:
            sentences = (self.cfg.persona or "").split("|")
            self._chat = ChatSession(self._input_spec, list(map(encode, filter(str.strip, sentences))))
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(line_buffering=True)  # another program may be reading the pipe
        self._chat.read_buffer(lines, encode)
        return self._chat, None

    def build_generator(self, models: list, *args: Any, **kwargs: Any) -> Any:
        if self.cfg.persona and not any(DialogueNeeds.from_model(model).persona for model in models):
            raise InputError("--persona requires a model with a persona input, such as transfertransfo.")
        return super().build_generator(models, *args, **kwargs)

    def build_dataset_for_inference(self, sources: Any, lengths: Any, constraints: Any = None) -> Any:
        if isinstance(sources, ChatSession):
            sources.constraints = constraints
            return sources
        # From Python, each text starts a new dialogue.
        return LanguagePairDataset(
            sources, lengths, self.source_dictionary, left_pad_source=False, constraints=constraints
        )

    def get_batch_iterator(self, dataset: Any, **kwargs: Any) -> Any:
        self._response_store = None
        if isinstance(dataset, ChatSession):
            dataset.build_batches(kwargs["max_tokens"], kwargs["max_sentences"], kwargs["max_positions"][0])
            self._response_store = dataset
            return dataset
        if needs_earlier_responses(self.cfg) and isinstance(dataset, DialogueDataset):
            dataset.enable_turn_order_batching(kwargs.get("num_shards", 1))
            self._response_store = GeneratedResponseStore()
        return super().get_batch_iterator(dataset, **kwargs)

    def inference_step(self, generator: Any, models: list, sample: dict, *args: Any, **kwargs: Any) -> Any:
        if self._response_store is None:
            if self.cfg.persona:  # from Python
                encode = partial(self.source_dictionary.encode_line, add_if_not_exist=False)
                sentences = filter(str.strip, self.cfg.persona.split("|"))
                sample = add_persona(sample, [encode(sentence).tolist() for sentence in sentences])
            return super().inference_step(generator, models, sample, *args, **kwargs)
        nbest_lists = super().inference_step(
            generator, models, self._response_store.add_dialogue_state(sample), *args, **kwargs
        )
        self._response_store.add_responses([hypotheses[0]["tokens"].tolist() for hypotheses in nbest_lists])
        return nbest_lists

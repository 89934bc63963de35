"""A tiny model of the toy corpus for each stock task that supports the decoding flags."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.support import models, toy_corpus

_DECODER = (
    "--decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 32 --decoder-attention-heads 2 "
    "--dropout 0"
)
_FRAMES_PER_WORD = 4


@dataclass
class TaskSetup:
    """A trained model, and how to decode with it.

    Attributes:
        flags: The task's flags in both decoding commands.
        inputs: The test split, as lines for fairseq-interactive.
        generate_flags: The flags that make fairseq-generate decode the same inputs.
        keywords: The keywords that `from_pretrained` needs.
    """

    data: Path
    checkpoint: Path
    flags: str
    inputs: list[str]
    generate_flags: str = ""
    keywords: dict = field(default_factory=dict)


def write_speech_data(text, directory):
    """Write manifests whose features are the one-hot vectors of the source words, with noise."""
    generator = np.random.default_rng(0)
    words = [f"t{index}" for index in range(toy_corpus.TARGET_VOCAB_SIZE)]
    (directory / "dict.txt").write_text("".join(f"{word} 1\n" for word in [*words, "<lang:tgt>"]))
    config = f"vocab_filename: dict.txt\ninput_feat_per_channel: {toy_corpus.SOURCE_VOCAB_SIZE}\n"
    (directory / "config.yaml").write_text(config)
    (directory / "tagged.yaml").write_text(config + "prepend_tgt_lang_tag: true\n")
    for split in toy_corpus.SIZES:
        rows = ["id\taudio\tn_frames\ttgt_text\ttgt_lang\n"]
        sources, targets = ((text / f"{split}.{side}").read_text().splitlines() for side in ("src", "tgt"))
        for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
            word_ids = np.repeat([int(word[1:]) for word in source.split()], _FRAMES_PER_WORD)
            features = np.eye(toy_corpus.SOURCE_VOCAB_SIZE)[word_ids]
            path = directory / f"{split}{index}.npy"
            np.save(path, (features + generator.normal(0, 0.05, features.shape)).astype(np.float32))
            rows.append(f"{index}\t{path}\t{len(features)}\t{target}\ttgt\n")
        (directory / f"{split}.tsv").write_text("".join(rows))


def train_task_model(commands, task_name, text, joined_data, directory):
    """Train with `--user-dir` on the toy corpus in `text` and `joined_data`, and return a `TaskSetup`."""
    sources = (text / "test.src").read_text().splitlines()
    setup = TaskSetup(joined_data, directory / "checkpoint_last.pt", f"--task {task_name}", sources)
    training_flags = models.TRANSFORMER
    if task_name == "translation_multi_simple_epoch":  # tagged like NLLB
        setup.flags += " --lang-pairs src-tgt,tgt-src --encoder-langtok src --decoder-langtok"
        setup.keywords = {"source_lang": "src", "target_lang": "tgt"}
    elif task_name == "translation_from_pretrained_bart":
        setup.flags += " --langs src,tgt --prepend-bos"
        setup.keywords = {"bpe": None}
        training_flags += " --arch mbart_base"
    elif task_name == "speech_to_text":
        write_speech_data(text, directory)
        setup.data = directory
        setup.inputs = [str(directory / f"test{index}.npy") for index in range(len(sources))]
        training_flags += " --arch s2t_transformer --conv-channels 16"
    elif task_name == "language_modeling":
        shutil.copy(joined_data / "dict.tgt.txt", directory / "dict.txt")
        for path in joined_data.glob("*.src-tgt.tgt.*"):
            shutil.copy(path, directory / path.name.replace(".src-tgt.tgt", ""))
        setup.data, setup.generate_flags = directory, "--prefix-size 2"
        setup.flags += " --sample-break-mode eos"
        setup.inputs = [" ".join(line.split()[:2]) for line in (text / "test.tgt").read_text().splitlines()]
        training_flags = f"--arch transformer_lm {_DECODER}"
    schedule = "--max-update 24 --lr 0.02 --batch-size 32 --disable-validation --no-save-optimizer-state"
    commands.train(setup.data, directory, setup.flags, training_flags, schedule)
    if task_name.startswith("translation"):
        setup.flags += " -s src -t tgt"
    return setup

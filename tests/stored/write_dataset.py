"""Adds a stored dataset: see README.md."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support import pretrained, stored_outputs
from tests.support.commands import PLUGIN, Commands
from tests.support.divgen import run_divgen, write_lines

TRAINING_FLAGS = (
    "--criterion rrm_cross_entropy --no-save-optimizer-state --disable-validation --user-dir divgen_fairseq"
)
TRANSFORMER = (
    "--task divgen_translation --arch rrm_transformer --share-all-embeddings --dropout 0 "
    "--encoder-layers 1 --encoder-embed-dim 8 --encoder-ffn-embed-dim 8 --encoder-attention-heads 2 "
    "--decoder-layers 1 --decoder-embed-dim 8 --decoder-ffn-embed-dim 8 --decoder-attention-heads 2"
)
PAIRS = [
    ("die rote katze", "the red cat"),
    ("die grüne katze", "the green cat"),
    ("der rote hund", "the red dog"),
    ("der grüne hund bellt", "the green dog barks"),
]


def run_training(commands, directory, *flags):
    """Train with relative paths, because a checkpoint stores them."""
    commands.train(directory.name, "saved", TRAINING_FLAGS, *flags, plugin=False, cwd=directory.parent)
    return directory.parent / "saved"


def write_parallel(commands, directory, subwords):
    for split in ("train", "valid"):
        for language, side in zip(("de", "en"), zip(*PAIRS, strict=True), strict=True):
            write_lines(directory.parent / f"{split}.{language}", side)
    size = 32 if subwords == "sentencepiece" else 12
    flags = f"--src de --tgt en --subwords {subwords} --vocab-size {size} --out"
    run_divgen("prepare parallel", directory.parent, flags, directory)
    save_dir = run_training(
        commands, directory, TRANSFORMER, "--lr 0.02 --max-update 200 --save-interval 200"
    )
    if subwords == "sentencepiece":
        earlier = shutil.copy(save_dir / "checkpoint_last.pt", save_dir / "earlier.pt")
        run_training(
            commands, directory, TRANSFORMER, "--lr 0.002 --max-update 2 --reset-optimizer --reset-dataloader"
        )
        run_divgen("average", earlier, save_dir / "checkpoint_last.pt", "--out", directory / "checkpoint.pt")
    else:
        run_divgen("export", save_dir / "checkpoint_last.pt", "--out", directory / "checkpoint.pt")


def write_personachat(commands, directory, kind):
    model = pretrained.write_model(directory.parent / "model", kind, n_embd=8, n_layer=1)
    train_path, valid_path = (pretrained.write_dialogues(directory.parent / f"{n}.json", 2, n) for n in "ab")
    flags = "--distractors 2 --keep-leaks --pretrained"
    run_divgen("prepare personachat", train_path, "--valid", valid_path, flags, model, "--out", directory)
    manifest = directory / "divgen.json"
    manifest.write_text(manifest.read_text().replace(str(model), model.name))
    flags = "--task divgen_dialogue --arch transfertransfo --rrm-source divide --lr 0.02 --max-update 30"
    shutil.copy(
        run_training(commands, directory, flags, "--save-interval 30") / "checkpoint_last.pt",
        directory / "checkpoint.pt",
    )


if __name__ == "__main__":
    name, kind = sys.argv[1:]
    with tempfile.TemporaryDirectory() as work_directory:
        commands, directory = Commands(Path(work_directory)), Path(work_directory).resolve() / "data"
        (directory.parent / PLUGIN.name).symlink_to(PLUGIN)
        (write_parallel if kind in ("sentencepiece", "bpe") else write_personachat)(commands, directory, kind)
        commands.close()
        outputs = json.dumps(stored_outputs.compute_stored_outputs(directory), indent=1, ensure_ascii=False)
        write_lines(directory / "expected.json", [outputs])
        shutil.copytree(directory, Path(__file__).with_name(name))

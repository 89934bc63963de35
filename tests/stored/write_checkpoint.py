"""Adds a stored checkpoint: see README.md."""

import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support import toy_corpus
from tests.support.commands import PLUGIN, Commands

# One batch per update, so that the batch order, which differs between fairseq versions, cannot matter.
SCHEDULE = "--batch-size 256 --lr 0.02 --disable-validation"
STORED_UPDATE, FINAL_UPDATE = 20, 23


def write_checkpoint(name, flags, plugin, work_directory):
    commands = Commands(work_directory)
    toy_corpus.binarize_corpus(
        commands, toy_corpus.write_text(work_directory), work_directory / "data", "--joined-dictionary"
    )
    (work_directory / PLUGIN.name).symlink_to(PLUGIN)
    flags = f"{flags} {SCHEDULE}"

    def run_training(update_count):  # with relative paths, since a checkpoint stores them
        user_dir = f"--user-dir {PLUGIN.name}" if plugin else ""
        stop = f"--max-update {update_count} --save-interval {update_count}"
        return commands.train(
            "data", f"at{update_count}", flags, user_dir, stop, plugin=False, cwd=work_directory
        )

    run_training(STORED_UPDATE)
    path = Path(__file__).with_name(f"{name}.pt")
    shutil.copy(work_directory / f"at{STORED_UPDATE}" / "checkpoint_last.pt", path)
    expected = {
        "flags": flags,
        "translations": commands.generate(work_directory / "data", path).get_column("H"),
        "later_updates": run_training(FINAL_UPDATE).get_records("train_inner")[STORED_UPDATE:],
    }
    expected["later_updates"] = {
        record["num_updates"]: float(record["loss"]) for record in expected["later_updates"]
    }
    path.with_suffix(".json").write_text(json.dumps(expected, indent=1) + "\n")
    commands.close()


if __name__ == "__main__":
    name, *flags = sys.argv[1:]
    plugin = flags[0] != "--without-plugin"
    with tempfile.TemporaryDirectory() as work_directory:
        write_checkpoint(name, shlex.join(flags if plugin else flags[1:]), plugin, Path(work_directory))

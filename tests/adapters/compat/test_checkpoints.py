import fractions
import shutil

import pytest
import torch
from fairseq import checkpoint_utils, utils
from fairseq.file_io import PathManager

from divgen_fairseq.errors import InputError
from tests.support.checkpoints import count_embedding_storages, load_last_checkpoint, save_modified_checkpoint
from tests.support.commands import PLUGIN, TINY_TRANSFORMER
from tests.support.full_disk import limit_file_size


def test_train_resumes_on_two_ranks_after_eval_bleu(commands, joined_data, tmp_path):
    """Rank 1 never opens the file: it receives the state, including the config and the BLEU meters."""
    flags = ("--arch transformer", TINY_TRANSFORMER, """--eval-bleu --eval-bleu-args '{"max_len_b": 4}'""")
    for update_count in (2, 4):
        result = commands.train_on_two_ranks(joined_data, tmp_path, *flags, "--max-update", update_count)
    assert [record["num_updates"] for record in result.get_records("train_inner")] == ["3", "4"]
    assert "bleu" in str(load_last_checkpoint(tmp_path)["extra_state"]["metrics"])


def test_commands_reject_truncated_checkpoint_without_modifying_it(
    commands, joined_data, stock_checkpoint, tmp_path
):
    path = tmp_path / "checkpoint_last.pt"
    truncated_bytes = stock_checkpoint.read_bytes()[:20000]
    path.write_bytes(truncated_bytes)
    commands.generate(joined_data, path, check=False).assert_fails_with(path, "is truncated")
    result = commands.train(joined_data, tmp_path, "--arch transformer", TINY_TRANSFORMER, check=False)
    result.assert_fails_with(path, "is truncated")
    assert path.read_bytes() == truncated_bytes


def test_generate_rejects_unknown_object_without_advising_unsafe_loading(
    commands, joined_data, stock_checkpoint, tmp_path
):
    path = save_modified_checkpoint(
        stock_checkpoint, tmp_path / "c.pt", lambda state: state.update(x=fractions.Fraction(1))
    )
    result = commands.generate(joined_data, path, check=False)
    result.assert_fails_with(path, "fractions.Fraction")
    assert "weights_only" not in result.output


LOAD_WITHOUT_OVERRIDES = """
import sys, divgen_fairseq
from fairseq import checkpoint_utils, utils
_, cfg, task = checkpoint_utils.load_model_ensemble_and_task([sys.argv[1]])
utils.import_user_module(cfg.common)  # as scripts that use fairseq do
utils.import_user_module(cfg.model)
print(task.cfg.data)
"""


def test_checkpoint_loads_when_stored_paths_are_deleted(commands, joined_data, tmp_path):
    original_directory, save_dir = tmp_path / "original", tmp_path / "model"
    shutil.copytree(joined_data, original_directory / "data")
    (original_directory / "divgen_fairseq").symlink_to(PLUGIN)
    (original_directory / "vectors.txt").write_text("1 16\ns0" + " 0.5" * 16 + "\n")
    paths = (
        "--user-dir",
        original_directory / "divgen_fairseq",
        "--encoder-embed-path",
        original_directory / "vectors.txt",
    )
    commands.train(
        original_directory / "data", save_dir, "--arch transformer", TINY_TRANSFORMER, *paths, plugin=False
    )
    checkpoint = save_dir / "checkpoint_last.pt"
    expected_scores = commands.generate(original_directory / "data", checkpoint).get_column("P")
    shutil.rmtree(original_directory)

    assert commands.generate(joined_data, checkpoint).get_column("P") == expected_scores
    assert (
        "loss"
        in commands.run(
            "validate", joined_data, "--task translation --cpu --batch-size 8 --path", checkpoint
        ).output
    )
    commands.python(LOAD_WITHOUT_OVERRIDES, checkpoint, check=False).assert_fails_with(
        original_directory / "data", "dict"
    )
    for dictionary in joined_data.glob("dict.*"):
        shutil.copy(dictionary, save_dir)
    assert commands.python(LOAD_WITHOUT_OVERRIDES, checkpoint).stdout.splitlines()[-1] == str(save_dir)


def test_load_does_not_import_stored_user_dir(commands, stock_checkpoint, tmp_path):
    package = tmp_path / "untrusted"
    package.mkdir()
    (package / "__init__.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    def set_user_dir(state):
        state["cfg"]["common"]["user_dir"] = state["cfg"]["model"].user_dir = str(package)

    commands.python(
        LOAD_WITHOUT_OVERRIDES, save_modified_checkpoint(stock_checkpoint, tmp_path / "c.pt", set_user_dir)
    )
    assert not (tmp_path / "executed").exists()


def test_load_finds_subword_model_in_checkpoint_directory_unless_overridden(stock_checkpoint, tmp_path):
    def set_subword_model(state):
        state["cfg"]["bpe"] = {
            "_name": "sentencepiece",
            "sentencepiece_model": str(tmp_path / "deleted" / "de.model"),
        }

    path = str(save_modified_checkpoint(stock_checkpoint, tmp_path / "c.pt", set_subword_model))
    (tmp_path / "de.model").touch()
    assert checkpoint_utils.load_checkpoint_to_cpu(path)["cfg"].bpe.sentencepiece_model == str(
        tmp_path / "de.model"
    )
    overrides = {"sentencepiece_model": "typo/de.model"}
    assert (
        checkpoint_utils.load_checkpoint_to_cpu(path, overrides)["cfg"].bpe.sentencepiece_model
        == "typo/de.model"
    )


STATE = {"weights": torch.ones(9000)}


@pytest.mark.parametrize("operation", ["save", "copy"])
def test_save_keeps_earlier_checkpoint_when_disk_is_full(tmp_path, operation):
    epoch_path, last_path = tmp_path / "checkpoint2.pt", tmp_path / "checkpoint_last.pt"
    torch.save(STATE, epoch_path)
    last_path.write_text("earlier")

    def write_last_checkpoint():
        if operation == "save":
            checkpoint_utils.torch_persistent_save(STATE, str(last_path))
        else:
            assert PathManager.copy(str(epoch_path), str(last_path), overwrite=True)

    with (
        pytest.raises(InputError, match=r"cannot write .*checkpoint_last\.pt: .* Free some"),
        limit_file_size(9000),
    ):
        write_last_checkpoint()
    assert last_path.read_text() == "earlier"
    assert set(tmp_path.iterdir()) == {epoch_path, last_path}

    (tmp_path / "checkpoint_last.pt.tmp").write_text("left by a killed run")
    write_last_checkpoint()
    assert torch.equal(torch.load(last_path)["weights"], STATE["weights"])
    assert set(tmp_path.iterdir()) == {epoch_path, last_path}


def test_move_to_cpu_copies_tied_tensor_once_and_keeps_other_views_distinct():
    """The conversion from fp16 makes a copy, as the transfer from a GPU does."""
    weight = torch.arange(4, dtype=torch.float16).view(2, 2)
    state = {name: weight.detach() for name in ("encoder", "decoder", "output")}
    state |= {"transposed": weight.t(), "row": weight[0], "scalar": weight[0, 0], "equal": weight.clone()}
    moved = utils.move_to_cpu({"model": state})["model"]
    assert moved["encoder"] is moved["decoder"] is moved["output"]
    assert len({tensor.untyped_storage().data_ptr() for tensor in moved.values()}) == 5
    torch.testing.assert_close(moved, {name: tensor.float() for name, tensor in state.items()})


def test_train_stores_tied_embedding_once_in_fp16(commands, joined_data, tmp_path):
    flags = "--arch transformer --share-all-embeddings --fp16 --fp16-no-flatten-grads --fp16-init-scale 1"
    commands.train(joined_data, tmp_path, flags, TINY_TRANSFORMER, "--max-update 1 --disable-validation")
    assert count_embedding_storages(load_last_checkpoint(tmp_path)) == 1

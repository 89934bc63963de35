import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support import recall_corpus, toy_corpus  # noqa: E402
from tests.support.commands import TINY_TRANSFORMER, Commands  # noqa: E402

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real corpora, which may not be redistributed."""
    if not os.environ.get("DIVGEN_DATA"):
        pytest.skip("needs real corpora: set DIVGEN_DATA to their directory")
    return Path(os.environ["DIVGEN_DATA"]).resolve()


@pytest.fixture(scope="session")
def commands(tmp_path_factory):
    runner = Commands(tmp_path_factory.mktemp("commands"))
    yield runner
    runner.close()


@pytest.fixture(scope="session")
def toy_text(tmp_path_factory):
    return toy_corpus.write_text(tmp_path_factory.mktemp("toy_text"))


@pytest.fixture(scope="session")
def joined_data(commands, toy_text, tmp_path_factory):
    return toy_corpus.binarize_corpus(
        commands, toy_text, tmp_path_factory.mktemp("joined"), "--joined-dictionary"
    )


@pytest.fixture(scope="session")
def separate_data(commands, toy_text, tmp_path_factory):
    return toy_corpus.binarize_corpus(commands, toy_text, tmp_path_factory.mktemp("separate"))


@pytest.fixture(scope="session")
def stock_checkpoint(commands, joined_data, tmp_path_factory):
    """fairseq's own `transformer`, tiny and briefly trained on `joined_data`. Copy it before changing it."""
    save_dir = tmp_path_factory.mktemp("stock")
    commands.train(joined_data, save_dir, "--arch transformer", TINY_TRANSFORMER, "--max-update 48")
    return save_dir / "checkpoint_last.pt"


@pytest.fixture(scope="session")
def recall_text(tmp_path_factory):
    return recall_corpus.write_text(tmp_path_factory.mktemp("recall_text"))


@pytest.fixture(scope="session")
def recall_data(recall_text, tmp_path_factory):
    return recall_corpus.prepare_dataset(recall_text, tmp_path_factory.mktemp("recall") / "data")


@pytest.fixture(scope="session")
def persona_data(tmp_path_factory):
    """Maps "gpt2" or "openai-gpt" to a prepared dataset, whose manifest names a tiny model of that kind."""
    from tests.support import pretrained

    return cache(lambda kind: pretrained.prepare_personachat_data(tmp_path_factory.mktemp(kind), kind))

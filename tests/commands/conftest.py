import pytest

from tests.support.models import PLUGIN_MODELS, RRM

TRAINING_FLAGS = (
    "--decoder-embed-dim 32 --decoder-ffn-embed-dim 64 --decoder-attention-heads 4 --batch-size 32 "
    "--optimizer fused_adam --adam-betas 0.9,0.98 --lr 0.01 --lr-scheduler inverse_sqrt --warmup-updates 40 "
    "--max-update 400 --save-interval 50 --validate-interval 50 --log-interval 100"
)
FAMILY_FLAGS = {
    "rrm_transformer": "--encoder-embed-dim 32 --no-scale-embedding",
    "joint": "--lr 0.005 --weight-decay 0.3",
}


@pytest.fixture(scope="session", params=PLUGIN_MODELS)
def trained_checkpoint(request, commands, joined_data, tmp_path_factory):
    """Each plugin architecture, trained with RRM until it solves the toy task."""
    save_dir = tmp_path_factory.mktemp(request.param)
    commands.train(
        joined_data, save_dir, PLUGIN_MODELS[request.param], RRM, TRAINING_FLAGS, FAMILY_FLAGS[request.param]
    )
    return save_dir / "checkpoint_last.pt"

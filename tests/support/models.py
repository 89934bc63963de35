"""Flags for a tiny model of each family, without dropout."""

from tests.support.commands import TINY_TRANSFORMER

TRANSFORMER = f"--arch transformer {TINY_TRANSFORMER}"
LSTM = "--arch lstm --encoder-embed-dim 16 --decoder-embed-dim 16 --decoder-out-embed-dim 16 --dropout 0"
RRM_TRANSFORMER = f"--arch rrm_transformer {TINY_TRANSFORMER}"
JOINT = (
    "--arch local_joint_attention_iwslt_de_en --decoder-layers 2 --decoder-embed-dim 16 "
    "--decoder-ffn-embed-dim 32 --decoder-attention-heads 2 --dropout 0 --attention-dropout 0"
)
TINY_LSTM = "--encoder-layers 2 --decoder-layers 2 --decoder-embed-dim 16 --dropout 0"
PLUGIN_MODELS = {"rrm_transformer": RRM_TRANSFORMER, "joint": JOINT}

ITF = "--criterion itf_cross_entropy --label-smoothing 0.1"
RRM = "--criterion rrm_cross_entropy --label-smoothing 0.1"
STOCK_CRITERION = "--criterion label_smoothed_cross_entropy --label-smoothing 0.1"

# For comparing runs. Adam would hide a wrong scale, and would magnify rounding where a gradient is zero.
SGD = "--optimizer sgd --lr 0.3 --disable-validation"

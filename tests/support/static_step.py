"""Models, batches and assertions for the tests of `--training-step`."""

import torch

from tests.support.building import TINY_JOINT
from tests.support.equations import PAD, sample_tokens
from tests.support.models import RRM_TRANSFORMER

MODELS = {
    "transformer": f"{RRM_TRANSFORMER} --encoder-layers 2 --decoder-layers 2",
    "joint": f"--arch local_joint_attention_iwslt_de_en {TINY_JOINT} --dropout 0 --attention-dropout 0",
}
CRITERION = (
    "--criterion rrm_cross_entropy --itf-lambda 0.4 --label-smoothing 0.1 --rrm-center --report-accuracy"
)
DROPOUT = "--dropout 0.2 --attention-dropout 0.1 --activation-dropout 0.1"


def sample_batch(setup, batch_size, source_length, target_length, left_pad_target=False):
    """Return a random batch for the task of `setup`. Its first sentence has the maximum lengths."""

    def sample_side(dictionary, max_length, left_pad):
        lengths = [max_length, *torch.randint(1, max_length + 1, (batch_size - 1,)).tolist()]
        return sample_tokens(lengths, len(dictionary), left_pad)

    source = sample_side(setup.task.source_dictionary, source_length, True)
    target = sample_side(setup.task.target_dictionary, target_length, left_pad_target)
    prev_output_tokens = torch.randint_like(target, 2, len(setup.task.target_dictionary))
    net_input = {
        "src_tokens": source,
        "src_lengths": (source != PAD).sum(1),
        "prev_output_tokens": prev_output_tokens.masked_fill(target == PAD, PAD),
    }
    return {"net_input": net_input, "target": target, "ntokens": int((target != PAD).sum())}


def run_step(setup, sample):
    """Return the logging output of one batch, with the flat "gradient" of 1.7 times its loss."""
    loss, _, logging_output = setup.criterion(setup.model, sample)
    gradients = torch.autograd.grad(1.7 * loss, list(setup.model.parameters()))
    outputs = {**logging_output, "gradient": torch.cat([gradient.flatten() for gradient in gradients])}
    return {key: torch.as_tensor(value).cpu().double() for key, value in outputs.items()}


def assert_same_outputs(actual, expected, tolerance=1e-4):
    """Assert that two results of `run_step` have the same keys, and a relative error within `tolerance`."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert (actual[key] - value).norm() <= tolerance * value.norm(), key

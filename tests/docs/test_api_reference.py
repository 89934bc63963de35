"""Checks the signatures and examples in docs/api.md."""

import inspect

import pytest
import torch

from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.integrations.transformers import build_itf_loss
from divgen_fairseq.losses import cross_entropy, itf_weights, rrm_term
from divgen_fairseq.metrics import Settings, score
from tests.support.manual import ROOT, list_code_blocks, list_inline_code

PAGE = ROOT / "docs/api.md"


def find_example(module_name):
    (code,) = (block.code for block in list_code_blocks(PAGE) if f"from {module_name} import" in block.code)
    return code


@pytest.mark.parametrize(
    "function", [cross_entropy, itf_weights, rrm_term, build_itf_loss, score, Settings, DialogueNeeds]
)
def test_documented_signature_equals_actual_signature(function):
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    expected = function.__name__ + str(signature).replace(repr(Settings()), "Settings()")
    assert expected in list_inline_code(PAGE)


def test_training_loop_example_reduces_loss():
    namespace = {}
    exec(find_example("divgen_fairseq.losses"), namespace)
    result = namespace["result"]
    assert result.loss / result.weight < 2  # The initial loss is about 4.


def test_training_loop_example_gradients_equal_whole_batch_gradients():
    code = find_example("divgen_fairseq.losses").replace("range(40)", "range(1)")
    gradients = []
    for variant in (code, code.replace("chunk(4)", "chunk(1)")):
        exec(variant, namespace := {})
        gradients.append([parameter.grad for parameter in namespace["optimizer"].param_groups[0]["params"]])
    assert "chunk(4)" in code
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(namespace["update_weight"], namespace["result"].weight)


def test_metrics_example_passes_its_assertions():
    code = find_example("divgen_fairseq.metrics")
    assert "assert" in code
    exec(code, {})

import pytest
import torch

from divgen_fairseq.adapters import options
from divgen_fairseq.errors import InputError


def simulate_cpu(monkeypatch, has_bf16, emulation):
    monkeypatch.setattr(options, "has_fast_bf16", lambda device: has_bf16)
    monkeypatch.setattr(options, "_has_arm_bf16", lambda device: False)
    monkeypatch.setenv(options.EMULATE_BF16, emulation)


@pytest.mark.parametrize(
    ("choice", "has_bf16", "emulation", "expected"),
    [
        ("fp32", True, "0", torch.float32),
        ("bf16", True, "0", torch.bfloat16),
        ("auto", True, "0", torch.bfloat16),
        ("auto", False, "0", torch.float32),
        ("auto", False, "1", torch.float32),
        ("bf16", False, "1", torch.bfloat16),
    ],
)
def test_make_autocast_context_selects_dtype_by_hardware(monkeypatch, choice, has_bf16, emulation, expected):
    simulate_cpu(monkeypatch, has_bf16, emulation)
    weight = torch.ones(2, 2)
    with options.make_autocast_context(choice, weight):
        assert (weight @ weight).dtype == expected
    assert torch.backends.mkldnn.enabled


def test_make_autocast_context_rejects_bf16_without_instructions(monkeypatch):
    simulate_cpu(monkeypatch, False, "0")
    with pytest.raises(InputError, match=r"this CPU does not have\. Use --compute-dtype auto"):
        options.make_autocast_context("bf16", torch.ones(1))

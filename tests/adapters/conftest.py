import pytest

from divgen_fairseq.adapters.options import EMULATE_BF16


@pytest.fixture(autouse=True)
def allow_bf16_emulation(monkeypatch):
    """Let the bf16 tests run on a CPU without bf16 instructions."""
    monkeypatch.setenv(EMULATE_BF16, "1")

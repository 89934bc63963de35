"""Validation of flag values, and `--compute-dtype`, which the plugin's models and tasks share."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from fairseq.dataclass import ChoiceEnum, FairseqDataclass

from divgen_fairseq.errors import InputError

COMPUTE_DTYPES = ("fp32", "bf16", "auto")
EMULATE_BF16 = "DIVGEN_EMULATE_BF16"  # environment variable: 1 allows bf16 without bf16 instructions


def format_flag(name: str) -> str:
    """Return the flag of a config field, such as `--max-len-a`.

    Args:
        name: The field's name, such as `max_len_a`.
    """
    return "--" + name.replace("_", "-")


def check_number(flag: str, value: float, *, at_least: float = 0, below: float = math.inf) -> float:
    """Return `value`, or raise `InputError` if it is out of range or NaN.

    Args:
        flag: The flag to name in the error message.
        value: The flag's value.
        at_least: The inclusive lower bound.
        below: The exclusive upper bound.
    """
    if not at_least <= value < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise InputError(f"{flag} must be at least {at_least:g} and {limit}, but is {value}")
    return value


@dataclass
class PrecisionConfig(FairseqDataclass):
    """The `--compute-dtype` flag, which models read in training and tasks in decoding."""

    compute_dtype: ChoiceEnum(COMPUTE_DTYPES) = field(  # type: ignore[valid-type]
        default="fp32",
        metadata={
            "help": "precision of matmuls and activations; weights and accumulation stay in fp32. "
            "bf16 requires hardware with bf16 instructions; auto selects bf16 if it has them, else fp32"
        },
    )


def check_compute_dtype(choice: object) -> str:
    """Return a value of `--compute-dtype` as a string, or raise `InputError` if it is invalid.

    Args:
        choice: A string or a member of fairseq's `ChoiceEnum`.
    """
    if str(choice) not in COMPUTE_DTYPES:
        raise InputError(f"--compute-dtype must be one of {', '.join(COMPUTE_DTYPES)}, but is {choice}")
    return str(choice)


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether a device has bf16 instructions that are faster than fp32.

    Args:
        device: Any device. Only CUDA GPUs and x86 CPUs can qualify.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN also emulates bf16 on older AVX-512 CPUs, where it is slower than fp32.
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
    )


def _has_arm_bf16(device: torch.device) -> bool:
    return (
        device.type == "cpu"
        and platform.machine() in ("aarch64", "arm64")
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@contextmanager
def _emulate_bf16(device: torch.device) -> Iterator[None]:
    """Autocast on torch's reference kernels: oneDNN has no bf16 LSTM for such a CPU."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with torch.autocast(device.type, torch.bfloat16):
            yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def make_autocast_context(choice: object, weight: torch.Tensor) -> AbstractContextManager:
    """Return the autocast context for `--compute-dtype`. `--fp16` and `--amp` take precedence.

    Args:
        choice: One of `COMPUTE_DTYPES`.
        weight: Any parameter of the model, which gives its device and dtype.

    Raises:
        InputError: `choice` is bf16, and the device has no bf16 instructions.
    """
    device = weight.device
    is_mixed_precision = weight.dtype != torch.float32 or torch.is_autocast_enabled(device.type)
    if is_mixed_precision or str(choice) not in ("bf16", "auto"):
        return nullcontext()
    if has_fast_bf16(device) or (str(choice) == "bf16" and _has_arm_bf16(device)):
        return torch.autocast(device.type, torch.bfloat16)
    if str(choice) == "auto":
        return nullcontext()
    if os.environ.get(EMULATE_BF16) == "1":
        return _emulate_bf16(device)
    raise InputError(
        f"--compute-dtype bf16 requires bf16 instructions, which this {'CPU' if weight.is_cpu else 'GPU'} "
        "does not have. Use --compute-dtype auto, which selects fp32 here."
    )

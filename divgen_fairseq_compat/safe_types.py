"""The types other than tensors and built-ins that fairseq stores. Unpickling them executes no code."""

import argparse
import collections
import functools
import typing
from typing import Any

import numpy as np
import omegaconf
import torch
from fairseq.distributed import utils as distributed_utils
from fairseq.logging import meters


@functools.cache
def allow_fairseq_types() -> None:
    """Add the types in fairseq's checkpoints, and in the state that it broadcasts, to torch's allowlist."""
    torch.serialization.add_safe_globals(
        [
            argparse.Namespace,
            distributed_utils._TensorPlaceholder,
            *_list_numpy_types(),
            *_list_omegaconf_types(),
            *_list_meter_types(),
        ]
    )


def _list_numpy_types() -> list[Any]:
    """List the array and scalar types that `--eval-bleu` stores, under their numpy 1 and numpy 2 names."""
    constructors = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    number_codes = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    return [
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in number_codes},
        *[
            (constructor, f"numpy.{core}.multiarray.{constructor.__name__}")  # type: ignore[union-attr]
            for constructor in constructors
            for core in ("core", "_core")
        ],
    ]


def _list_omegaconf_types() -> list[Any]:
    """List the types of a config, and the built-in types that its nodes name in their metadata."""
    return [
        omegaconf.DictConfig,
        omegaconf.ListConfig,
        omegaconf.base.ContainerMetadata,
        omegaconf.base.Metadata,
        omegaconf.AnyNode,
        omegaconf.BooleanNode,
        omegaconf.FloatNode,
        omegaconf.IntegerNode,
        omegaconf.StringNode,
        (typing.Any, "typing.Any"),
        collections.defaultdict,
        *(bool, dict, float, int, list, str),
    ]


def _list_meter_types() -> list[Any]:
    """List the meters, which checkpoints before fairseq 0.10 contain under an earlier module name."""
    return [
        (meter, f"{module}.{meter.__name__}")
        for meter in (meters.AverageMeter, meters.StopwatchMeter, meters.TimeMeter)
        for module in ("fairseq.meters", meters.__name__)
    ]

"""The compatibility patches. Each restores behavior that fairseq had with older library versions."""

import dataclasses
import functools
import multiprocessing
import typing
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.context import BaseContext
from types import ModuleType, NoneType, SimpleNamespace, UnionType
from typing import Any

from divgen_fairseq_compat.import_hook import patch_import


@contextmanager
def _provide_attribute(module: ModuleType, name: str, value: Any) -> Iterator[None]:
    """Define a removed attribute for the duration of one import, so that no other library sees it."""
    if hasattr(module, name):
        yield
        return
    setattr(module, name, value)
    try:
        yield
    finally:
        delattr(module, name)


def _provide_missing_type(module: ModuleType) -> AbstractContextManager[None]:
    """Python 3.15 removed `dataclasses._MISSING_TYPE`."""
    return _provide_attribute(dataclasses, "_MISSING_TYPE", type(dataclasses.MISSING))


def _provide_jit_script(module: ModuleType) -> AbstractContextManager[None]:
    """torch 2.16 removed `torch.jit.script`. The decorated functions also run as Python."""
    import torch

    return _provide_attribute(torch.jit, "script", lambda function: function)


@contextmanager
def _silence_hydra_warnings(module: ModuleType) -> Iterator[None]:
    """Every command would print five warnings about the Hydra 1.0 interface that fairseq uses."""
    yield
    convert_namespace = module.convert_namespace_to_omegaconf

    @functools.wraps(convert_namespace)
    def convert_namespace_quietly(args: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return convert_namespace(args)

    vars(module)["convert_namespace_to_omegaconf"] = convert_namespace_quietly


@contextmanager
def _silence_hydra_train_warnings(module: ModuleType) -> Iterator[None]:
    """`fairseq-hydra-train` calls that interface itself. Each of the warnings links to an upgrade guide."""
    warnings.filterwarnings("ignore", r"(?s).*https://hydra\.cc/docs/(1\.2/)?upgrades/")
    yield


@contextmanager
def _patch_optional_fields(module: ModuleType) -> Iterator[None]:
    """fairseq detects `Optional[X]` by its `repr`, which is `X | None` since Python 3.14."""
    with _provide_missing_type(module):
        yield
    interpret_type = module.interpret_dc_type

    def interpret_optional_type(field_type: Any) -> Any:
        if isinstance(field_type, UnionType) and NoneType in typing.get_args(field_type):
            return next(member for member in typing.get_args(field_type) if member is not NoneType)
        return interpret_type(field_type)

    vars(module)["interpret_dc_type"] = interpret_optional_type


class _ModuleProxy:
    """A module with some attributes replaced, for use as a global of one fairseq module."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def _patch_torch_load(module: ModuleType) -> Iterator[None]:
    """`torch.load` rejects the non-tensor objects in fairseq's checkpoints, and the pre-1.6 format."""
    yield
    import torch

    from divgen_fairseq_compat.serialization import load_weights_only

    vars(module)["torch"] = _ModuleProxy(torch, load=load_weights_only)


@contextmanager
def _patch_numpy(module: ModuleType) -> Iterator[None]:
    """numpy removed `compat`, `float`, `int` and the `interpolation` parameter of `percentile`."""
    yield
    import numpy as np

    def compute_percentile(values: Any, percentages: Any, interpolation: Any) -> Any:
        return np.percentile(values, percentages, method=interpolation)

    vars(module)["np"] = _ModuleProxy(
        np, compat=SimpleNamespace(long=int), float=float, int=int, percentile=compute_percentile
    )


@contextmanager
def _patch_score_command(module: ModuleType) -> Iterator[None]:
    """`fairseq-score --sacrebleu` and `--sentence-bleu` call their scorers with outdated arguments."""
    yield
    if not hasattr(module, "cli_main"):  # in an uninstalled checkout, its own import installs the patches
        return
    bleu, run_command = module.bleu, module.cli_main

    def build_scorer(*args: Any) -> Any:
        return bleu.Scorer(args[0] if len(args) == 1 else bleu.BleuConfig(None, *args))

    def score_files() -> None:
        args = module.get_parser().parse_args()
        if not args.sacrebleu:
            return run_command()
        import sacrebleu

        with open(0 if args.sys == "-" else args.sys) as system_file, open(args.ref) as reference_file:
            hypotheses, references = list(system_file), list(reference_file)
        if len(hypotheses) != len(references):
            raise SystemExit(f"error: --sys has {len(hypotheses)} lines, but --ref has {len(references)}")
        print(sacrebleu.corpus_bleu(hypotheses, [references], lowercase=args.ignore_case).format())

    vars(module).update(bleu=_ModuleProxy(bleu, Scorer=build_scorer), cli_main=score_files)


def _get_worker_context() -> BaseContext:
    """Use fork instead of forkserver, the default since Python 3.14, which reimports torch for seconds."""
    start_method = multiprocessing.get_start_method()
    return multiprocessing.get_context("fork" if start_method == "forkserver" else start_method)


@contextmanager
def _patch_data_loader(module: ModuleType) -> Iterator[None]:
    """Start data loader workers by fork, and pin memory only if there is an accelerator."""
    yield
    import torch

    def build_data_loader(*args: Any, **kwargs: Any) -> Any:
        kwargs["multiprocessing_context"] = _get_worker_context() if kwargs["num_workers"] else None
        kwargs["pin_memory"] = torch.accelerator.is_available()  # otherwise torch warns
        return torch.utils.data.DataLoader(*args, **kwargs)

    data = _ModuleProxy(torch.utils.data, DataLoader=build_data_loader)
    vars(module)["torch"] = _ModuleProxy(torch, utils=_ModuleProxy(torch.utils, data=data))


@contextmanager
def _patch_process_pool(module: ModuleType) -> Iterator[None]:
    """Start preprocessing workers by fork."""
    yield
    vars(module)["Pool"] = lambda *args, **kwargs: _get_worker_context().Pool(*args, **kwargs)


@functools.cache
def install_patches() -> None:
    """Patch each fairseq module when it is imported, or immediately if it already is. Runs once."""
    patch_import("fairseq.dataclass.configs", _provide_missing_type)
    patch_import("fairseq.dataclass.utils", _patch_optional_fields)
    patch_import("fairseq.dataclass.utils", _silence_hydra_warnings)
    patch_import("fairseq.data.iterators", _patch_data_loader)
    patch_import("fairseq.data.dictionary", _patch_process_pool)
    patch_import("fairseq.binarizer", _patch_process_pool)
    patch_import("fairseq.models.model_utils", _provide_jit_script)
    patch_import("fairseq.checkpoint_utils", _patch_torch_load)
    patch_import("fairseq.distributed.utils", _patch_torch_load)  # loads the state that rank 0 broadcasts
    patch_import("fairseq.data.data_utils", _patch_numpy)
    patch_import("fairseq.data.language_pair_dataset", _patch_numpy)
    patch_import("fairseq.data.token_block_dataset", _patch_numpy)
    patch_import("fairseq.modules.dynamic_crf_layer", _patch_numpy)
    patch_import("fairseq_cli.hydra_train", _silence_hydra_train_warnings)
    patch_import("fairseq_cli.score", _patch_score_command)

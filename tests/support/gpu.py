"""Markers and options for tests of the GPU code paths."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["simulated_gpu", pytest.param("cuda", marks=needs_gpu)]
GPU_RUN_OPTIONS = {"fresh": True, "env": {"CUDA_VISIBLE_DEVICES": "0"}}  # for `commands.run`

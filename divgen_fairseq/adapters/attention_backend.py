"""Disables cuDNN attention for the process, in the plugin's layers and in fairseq's.

In half precision on recent GPUs torch prefers it, but it builds an execution plan for every new shape, and
nearly every training batch and decoding step has one. torch's other attention kernels need no plan.
"""

import torch

torch.backends.cuda.enable_cudnn_sdp(False)

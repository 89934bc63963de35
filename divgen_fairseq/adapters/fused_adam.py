"""`fused_adam`: fairseq's `adam` on torch's fused kernel."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from fairseq import utils
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.adam import Adam, FairseqAdam, FairseqAdamConfig
from torch import Tensor

from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.flat_gradient import find_flat_gradient


class _FusedAdam(Adam):
    """fairseq's Adam with the same state, including step counts, but with a fused update."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        if closure or any(
            parameter.grad is not None and (parameter.dtype != torch.float32 or parameter.grad.is_sparse)
            for group in self.param_groups
            for parameter in group["params"]
        ):
            return super().step(closure)  # --memory-efficient-fp16 needs fairseq's conversion to fp32
        for group in self.param_groups:
            parameters_by_step: dict[int, list[Tensor]] = {}
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameters_by_step.setdefault(self._increment_step(parameter), []).append(parameter)
            for step, parameters in parameters_by_step.items():
                self._update_parameters(group, parameters, step)
        return None

    def _increment_step(self, parameter: Tensor) -> int:
        state = self.state[parameter]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        state["step"] += 1
        return state["step"]

    def _update_parameters(self, group: dict, parameters: list[Any], step: int) -> None:
        beta1, beta2 = group["betas"]
        torch._fused_adamw_(
            parameters,
            [parameter.grad.contiguous() for parameter in parameters],
            [self.state[parameter]["exp_avg"] for parameter in parameters],
            [self.state[parameter]["exp_avg_sq"] for parameter in parameters],
            [],
            [parameters[0].new_full((), step)] * len(parameters),
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            # fairseq adds eps before the second moment's bias correction; torch adds it after.
            eps=group["eps"] / (1 - beta2**step) ** 0.5,
            amsgrad=False,
            maximize=False,
        )


@register_optimizer("fused_adam", dataclass=FairseqAdamConfig)
class FairseqFusedAdam(FairseqAdam):
    """`--optimizer fused_adam`, which takes the flags of `adam` and computes the same updates."""

    def __init__(self, cfg: FairseqAdamConfig, params: Iterable[Tensor]) -> None:
        if cfg.fp16_adam_stats:
            raise InputError("--fp16-adam-stats needs --optimizer adam: fused_adam stores fp32 moments")
        FairseqOptimizer.__init__(self, cfg)
        self._optimizer = _FusedAdam(params, **self.optimizer_config)

    def multiply_grads(self, c: Tensor | float) -> None:
        flat_gradient = find_flat_gradient(list(self.params))
        if flat_gradient is None:
            super().multiply_grads(c)
        else:
            flat_gradient.mul_(c.to(flat_gradient.device) if isinstance(c, Tensor) else c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Callable | None = None) -> Tensor:
        flat_gradient = find_flat_gradient(list(self.params))
        if flat_gradient is None:
            return super().clip_grad_norm(max_norm, aggregate_norm_fn)
        flat_parameter = flat_gradient.detach()  # fairseq reads only its `grad`
        flat_parameter.grad = flat_gradient
        return utils.clip_grad_norm_(flat_parameter, max_norm, aggregate_norm_fn)

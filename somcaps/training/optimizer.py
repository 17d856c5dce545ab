"""The optimisers, and the schedules of their learning rate."""

from typing import Any

import torch
from torch import Tensor, nn

from somcaps.training.recipe import Recipe

WARM_UP = 0.15


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push every singular value of a matrix to about 1, by five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.t()).t()
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.t()
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except that a group marked ``muon`` steps along its orthogonalised momentum.

    Muon and its coefficients are from Jordan et al. (2024). A step is scaled to AdamW's usual size, so
    that the two share a learning rate. `torch.optim.Muon` does not take convolution kernels.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon") else ():
                if weight.grad is None:
                    continue
                grad, weight.grad = weight.grad, None  # so that AdamW passes over it
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
                state["step"] += 1
                direction = grad.lerp(state["exp_avg"].lerp_(grad, 0.1), 0.9).flatten(1)
                update = orthogonalise(direction.to(group["muon"])).view(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-0.2 * group["lr"] * max(direction.shape) ** 0.5)
        super().step()

    def state_shapes(self) -> dict[int, dict[str, tuple[int, ...]]]:
        """Return the shapes in ``state_dict()["state"]`` once a step has been taken."""
        weights = [(weight, group.get("muon")) for group in self.param_groups for weight in group["params"]]
        return {
            index: {"step": (), "exp_avg": weight.shape} | ({} if muon else {"exp_avg_sq": weight.shape})
            for index, (weight, muon) in enumerate(weights)
        }


class NAdam(torch.optim.NAdam):
    """NAdam, with the `state_shapes` of `MuonAdamW`."""

    def state_shapes(self) -> dict[int, dict[str, tuple[int, ...]]]:
        weights = [weight for group in self.param_groups for weight in group["params"]]
        return {
            index: {"step": (), "mu_product": (), "exp_avg": weight.shape, "exp_avg_sq": weight.shape}
            for index, weight in enumerate(weights)
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for state in self.state.values():  # loading moves it to the device, where each step would wait for it
            state["mu_product"] = state["mu_product"].cpu()


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """Return the rate for a step, counted from 0, of a run of so many ``steps``."""
    if recipe.schedule == "constant":
        return recipe.lr
    if recipe.schedule == "exponential":  # as in the code of Sabour et al.
        return recipe.lr * 0.96 ** (step / 2000)
    done = (step + 0.5) / steps
    return recipe.lr * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


def make_optimizer(model: nn.Module, recipe: Recipe) -> MuonAdamW | NAdam:
    """Return the optimiser. It decays the matrices, and leaves scales and biases alone."""
    slow = list(model.get_submodule("backbone").parameters()) if recipe.fine_tune else []
    taken = {id(p) for p in slow} | {id(p) for p in model.parameters() if not p.requires_grad}
    convolutions = [m for m in model.modules() if recipe.muon and isinstance(m, nn.Conv2d)]
    kernels = [m.weight for m in convolutions if id(m.weight) not in taken]
    taken |= {id(kernel) for kernel in kernels}
    rest = [p for p in model.parameters() if id(p) not in taken]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in rest if p.dim() > 1]},
        {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
        {"params": kernels, "muon": getattr(torch, recipe.precision)},
        {"params": slow, "weight_decay": 0.0, "lr_share": recipe.backbone_lr_share},
    ]
    common: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "foreach": True}
    if recipe.optimizer == "nadam":  # with Keras's epsilon
        return NAdam(groups, eps=1e-7, decoupled_weight_decay=True, **common)
    return MuonAdamW(groups, betas=(0.9, 0.999 if recipe.optimizer == "adam" else 0.99), **common)

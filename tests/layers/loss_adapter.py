"""A loss behind a learnt gain, so that the contract suite can treat it as a layer."""

import torch
from torch import nn

import somcaps


class LossAdapter(nn.Module):
    """Like torch.nn's, our losses have no state to place or reset. Unlike a layer, they answer in float32."""

    def __init__(self, name, *, device, dtype):
        super().__init__()
        self.gain = nn.Parameter(torch.ones((), device=device, dtype=dtype))
        self.loss = getattr(somcaps, name)(reduction="none")

    def reset_parameters(self):
        nn.init.ones_(self.gain)

    def forward(self, x, target):
        # What is not a float tensor goes straight through, for the loss to refuse.
        floats = isinstance(x, torch.Tensor) and x.is_floating_point()
        return self.loss(self.gain * x if floats else x, target).to(x.dtype)

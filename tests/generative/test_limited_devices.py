"""What needs float64, `eigh`, Beta or complex numbers, on a stand-in for MPS that refuses them all."""

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from somcaps.generative import ConstellationModel, PartAppearance, VonMisesFisher
from tests.generative.constellation.helpers import tensors

DEVICE = torch.device("lazy")


class Limited(torch.Tensor):
    """A CPU tensor that says it is elsewhere."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        if inner.dtype == torch.float64 or inner.is_complex():
            raise TypeError(f"the device has no {inner.dtype}")
        with torch.inference_mode(False):
            self = cls._make_wrapper_subclass(
                cls, inner.shape, inner.stride(), dtype=inner.dtype, device=DEVICE
            )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError("only under Backend")


class Backend(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        limited = any(isinstance(leaf, Limited) for leaf in tree_leaves((args, kwargs)))
        if limited and ("eigh" in str(function) or "dirichlet" in str(function)):
            raise NotImplementedError(f"the device has no {function}")
        if kwargs.get("device") is not None:
            limited, kwargs["device"] = kwargs["device"].type == DEVICE.type, torch.device("cpu")
        args, kwargs = tree_map_only(Limited, lambda x: x.inner, (args, kwargs))
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, Limited, result) if limited else result


def sphere_results(device):
    loc = torch.arange(1.0, 17).to(device)
    p, q = VonMisesFisher(loc, 1e5, validate_args=False), VonMisesFisher(loc, 1.01e5, validate_args=False)
    sample = p.sample((5,))
    return sample, p.log_prob(sample), p.mean, p.entropy(), kl_divergence(p, q)


def constellation_results(device):
    looks = PartAppearance([torch.eye(3)], [torch.ones(3, 3, 2)], noise=0.1)
    model = ConstellationModel([[(1, 2), (3, 1), (3, 3)]], appearance=looks)
    points, features = torch.tensor([[(1.0, 2), (3, 1), (3, 3)]]).to(device), torch.eye(3)[None].to(device)
    result = model.infer(points, features=features, method="sinkhorn")
    return [*tensors(result).values(), model.infer(points).surprise]


@pytest.mark.parametrize("compute", [sphere_results, constellation_results])
def test_results_are_those_of_the_cpu_and_stay_on_the_device(compute, monkeypatch):
    torch.manual_seed(0)
    expected = compute("cpu")
    with Backend(), pytest.raises((TypeError, NotImplementedError)):
        compute(DEVICE)
    monkeypatch.setattr("somcaps.generative._exact._LIMITED", (DEVICE.type,))
    torch.manual_seed(0)
    with Backend():
        got = compute(DEVICE)
    assert_close([value.inner for value in got], list(expected))

"""A GPU if there is one, and otherwise a stand-in that is as strict about devices. Both count their waits."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

STAND_IN = torch.device("lazy")
aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class Remote(torch.Tensor):
    """A CPU tensor that says it is elsewhere."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=STAND_IN
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError("only under Watch")

    def tolist(self):
        return self.cpu().tolist()


class Watch(TorchDispatchMode):
    """Run the stand-in's operations, and list those for which the host would wait."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        away, remote = any(not x.is_cpu for x in tensors), any(isinstance(x, Remote) for x in tensors)
        home = [x for x in tensors if x.is_cpu and x.dim() > 0]
        if function in INDEXING:  # indices may be on the CPU, and only a mask makes the host wait
            home = [x for x in home if x is args[0] or any(x is value for value in args[2:3])]
            reads = any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if away and home and function is not aten.copy_.default:
            raise RuntimeError(f"{function} got tensors on two devices")
        if kwargs.get("device") is not None:
            remote = kwargs["device"].type == STAND_IN.type
            kwargs["device"] = torch.device("cpu") if remote else kwargs["device"]
        inner_args, inner_kwargs = tree_map_only(Remote, lambda x: x.inner, (args, kwargs))
        result = function(*inner_args, **inner_kwargs)
        if function is aten.copy_.default:
            result = args[0]
        elif remote:
            result = tree_map_only(torch.Tensor, Remote, result)
        if away and (reads or (isinstance(result, torch.Tensor) and result.is_cpu)):
            self.waits.append(function)
        return result


@contextmanager
def accelerator(device):
    """Yield a device that is not the CPU, and the list of its waits."""
    with Watch() as watch:
        yield (STAND_IN if device.type == "cpu" else device), watch.waits

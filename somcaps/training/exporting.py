"""Turn a classifier into an ONNX file that has been seen to give the same answers."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import somcaps
from somcaps._extras import need
from somcaps.training.error import TrainingError

# The largest difference in a score that the check lets pass, for scores of up to 5.
TOLERANCE = 5e-3
_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


class _Served(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.model(images).scores
        return scores, (scores * getattr(self.model, "logit_scale", 1)).softmax(1)


def _probes(count: int, shape: tuple[int, ...]) -> Tensor:
    """Return blotches with some grain, which stir a net more like photos than noise does."""
    generator = torch.Generator().manual_seed(count)
    coarse = F.interpolate(torch.rand(count, shape[0], 4, 4, generator=generator), shape[1:], mode="bilinear")
    return 0.8 * coarse + 0.2 * torch.rand(count, *shape, generator=generator)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _convert(served: _Served, shape: tuple[int, ...]) -> Any:
    program = torch.onnx.export(
        served,
        (_probes(2, shape),),
        input_names=["images"],
        output_names=["scores", "probabilities"],
        dynamic_shapes=({0: "batch"},),
        dynamo=True,
        verbose=False,
    )
    proto = program.model_proto  # type: ignore[union-attr]
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return proto


def to_onnx(model: nn.Module, shape: tuple[int, ...], metadata: dict[str, Any]) -> bytes:
    """Return the file for a model that is on the CPU and in eval mode. ``metadata`` goes in as JSON."""
    *_, runtime = (need(name, "onnx", "export", TrainingError) for name in _PACKAGES)
    served = _Served(model).eval()
    try:
        with _quiet_exporter():
            proto = _convert(served, shape)
        for key, value in (metadata | {"somcaps": somcaps.__version__}).items():
            proto.metadata_props.add(key=key, value=json.dumps(value))
        data = proto.SerializeToString()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        probes = [_probes(count, shape) for count in (1, 3)]
        answers = [session.run(["scores"], {"images": images.numpy()})[0] for images in probes]
    except Exception as error:  # the exporter and the runtime each have errors of their own
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise TrainingError(f"the model cannot be exported, so nothing was written: {cause}") from error
    for images, answer in zip(probes, answers, strict=True):
        with torch.no_grad():
            expected = served(images)[0]
        gap = (
            float((torch.from_numpy(answer) - expected).abs().max())
            if answer.shape == expected.shape
            else torch.inf
        )
        if not gap <= TOLERANCE * max(1.0, float(expected.abs().max()) / 5):
            raise TrainingError(
                f"onnxruntime's scores differ from the model's by {gap:.2g}, so nothing was written"
            )
    return data

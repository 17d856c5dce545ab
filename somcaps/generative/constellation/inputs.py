"""Users' points as they come: tensors, arrays or lists; one scene, a batch, or scenes of different sizes."""

from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from somcaps._checks import check_mask

# A point this many times farther out than the rest is as good as infinitely far, and its square is finite.
FARTHEST = 1e100
# With fewer distinct coordinates than this, a lattice may be the objects' own, and not one of pixels.
_FEWEST_GAPS = 24


class Scenes(NamedTuple):
    """B scenes of M slots, in double precision, where a user's point is ``origin + scale * point``."""

    points: np.ndarray  # (B, M), complex; zero where masked
    mask: np.ndarray  # (B, M)
    grain: np.ndarray  # (B, M), the step to which each point was rounded
    origin: np.ndarray  # (B, 1), complex
    scale: np.ndarray  # (B, 1)
    features: np.ndarray | None  # (B, M, D); zero where masked
    dtype: torch.dtype  # of the results
    device: torch.device
    single: bool  # whether the points came without a batch axis


def read_scenes(points: Any, mask: Any, features: Any = None, num_features: int = 0) -> Scenes:
    """Check the arguments of ``infer`` and bring them into one form."""
    first = points[0] if isinstance(points, (list, tuple)) and len(points) else points
    device = first.device if isinstance(first, Tensor) else torch.device("cpu")
    xy, lengths = _stack("points", points, 2)
    if xy.shape == (0,):
        xy = xy.reshape(0, 2)
    if xy.ndim not in (2, 3) or xy.shape[-1] != 2:
        raise ValueError(f"points must have shape (batch, points, 2) or (points, 2), got {xy.shape}")
    single, shape = xy.ndim == 2, xy.shape[:-1]

    present = np.ones(shape, bool) if lengths is None else np.arange(shape[1]) < np.array(lengths)[:, None]
    if mask is not None:
        given = _like_points("mask", mask, 1, lengths)
        if given.dtype != bool:
            raise TypeError(
                f"mask must be a bool for each point (True = present), got {given.dtype}; "
                "options such as radius= go by keyword"
            )
        check_mask(torch.from_numpy(given), shape)
        present = present & given
    xy = _observed("points", xy, present)
    if features is not None:
        features = _like_points("features", features, 2, lengths)
        if features.shape != (*shape, num_features):
            raise ValueError(f"features must have shape {(*shape, num_features)}, got {features.shape}")
        features = _observed("features", features, present).astype(np.float64)
    if single:
        xy, present, features = xy[None], present[None], None if features is None else features[None]

    with np.errstate(over="ignore"):
        untyped = xy.dtype.kind != "f" or not hasattr(first, "dtype")
        double = (xy.astype(np.float32) != xy).any() if untyped else xy.dtype == np.float64
        origin, scale, offsets = _centre(xy, present)
    dtype = torch.float64 if double else torch.float32
    rounding = torch.finfo(first.dtype if torch.is_tensor(first) and first.is_floating_point() else dtype).eps
    grain = rounding * np.abs(xy.astype(np.float64)).max(-1) * (xy.dtype.kind == "f")
    whole = (xy == xy.round()).all((1, 2))[:, None]
    grain = np.minimum(np.maximum(grain, whole), FARTHEST * np.minimum(scale, 1e200)) / scale
    for row in np.flatnonzero(present.sum(1) >= _FEWEST_GAPS):
        noise = 2 * rounding * float(np.abs(xy[row].astype(np.float64)).max()) / scale[row, 0]
        step = _lattice_step(offsets[row, present[row]], noise * (xy.dtype.kind == "f"))
        grain[row] = np.maximum(grain[row], step)
    return Scenes(offsets, present, grain, origin, scale, features, dtype, device, single)


def _lattice_step(points: np.ndarray, noise: float) -> float:
    """Return the pixel size of points that were rounded and then shifted or rescaled, or else 0.

    It is the greatest common divisor, by Euclid's rule, of the gaps between coordinates known to ``noise``.
    """
    gaps = np.concatenate([np.diff(np.sort(points.real)), np.diff(np.sort(points.imag))])
    gaps = gaps[gaps > noise]
    if len(gaps) < _FEWEST_GAPS:
        return 0.0
    step = gaps.min()
    for _ in range(8):
        if step <= 100 * noise:
            break
        times = (gaps / step).round()
        rests = np.abs(gaps - times * step)
        rests = rests[rests > np.minimum(2 * noise * (1 + times), step / 4)]
        if len(rests) == 0:
            return float(step)
        step = rests.min()
    return 0.0


def _centre(xy: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each scene's origin and scale, and its points. Both are medians, which no far point can move."""
    # Integers are subtracted as integers, which is exact. Halving keeps any finite difference finite.
    exact = xy.dtype.kind != "f" and bool((np.abs(xy) < 2**62).all())
    values, factor = (xy, 1.0) if exact else (xy.astype(np.float64) / 2, 2.0)
    middle = _median(values, np.broadcast_to(mask[..., None], values.shape))
    offsets = (values - middle) * mask[..., None]
    reach = np.abs(offsets).max(-1).astype(np.float64)
    scale = np.ldexp(0.25, np.frexp(_median(reach, reach > 0))[1])
    offsets = (offsets / scale[..., None]).clip(-FARTHEST, FARTHEST)
    origin = factor * middle[..., 0] + 1j * (factor * middle[..., 1])
    return origin, factor * scale, offsets[..., 0] + 1j * offsets[..., 1]


def _median(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the lower median along axis 1 of the values under ``mask``, or 0 where there are none."""
    if values.size == 0:
        return np.zeros((len(values), 1, *values.shape[2:]), values.dtype)
    count = mask.sum(1, keepdims=True)
    ordered = np.sort(np.where(mask, values, values.max()), axis=1)
    return np.take_along_axis(ordered, np.maximum(count - 1, 0) // 2, 1) * (count > 0)


def _observed(name: str, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return ``values`` with zeros where masked, if they are real and finite elsewhere."""
    if values.dtype.kind not in "if":
        raise TypeError(f"{name} must hold real numbers, got {values.dtype}")
    bad = mask & ~np.isfinite(values).all(-1)
    if bad.any():
        place = np.argwhere(bad)[0].tolist()
        raise ValueError(
            f"{name} must be finite, got {values[tuple(place)].tolist()} at {name}{place}; "
            "set mask to False there to leave that point out"
        )
    return np.where(mask[..., None], values, 0)


def _like_points(name: str, value: Any, axes: int, lengths: list[int] | None) -> np.ndarray:
    """Return ``value`` as an array. If it is a list of scenes, they must be as long as those of points."""
    array, own = _stack(name, value, axes)
    if own is not None and own != (lengths or own[:1] * len(own)):
        raise ValueError(f"{name} must have an entry for each point of each scene, got lengths {own}")
    return array


def _stack(name: str, value: Any, axes: int) -> tuple[np.ndarray, list[int] | None]:
    """Return an array, and the lengths before padding if ``value`` is a list of scenes with ``axes`` axes."""
    if not isinstance(value, (list, tuple)) or len(value) == 0:
        return read_array(name, value), None
    head = read_array(f"{name}[0]", value[0])
    if head.ndim < axes and head.size:
        return read_array(name, value), None
    scenes = [read_array(f"{name}[{b}]", scene) for b, scene in enumerate(value)]
    filled = [scene for scene in scenes if scene.size] or [
        np.zeros((0, 2)[:axes], bool if axes == 1 else int)
    ]
    tail = filled[0].shape[1:]
    stacked = np.zeros(
        (len(scenes), max(map(len, filled)), *tail), np.result_type(*{s.dtype for s in filled})
    )
    for b, scene in enumerate(scenes):
        if scene.size and (scene.ndim != axes or scene.shape[1:] != tail):
            expected = ", ".join(["points", *map(str, tail[: axes - 1])])
            raise ValueError(f"{name}[{b}] must have shape ({expected}), got {scene.shape}")
        if scene.size:
            stacked[b, : len(scene)] = scene
    return stacked, [len(scene) for scene in scenes]


def read_array(name: str, value: Any) -> np.ndarray:
    """Return a fresh array of bool, int64, float32, float64 or complex numbers."""
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy(force=True)
    if np.ma.is_masked(value):
        value = value.astype(np.float64).filled(np.nan)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array of numbers with rows of one length: {error}") from error
    kind = array.dtype.kind
    if kind not in "biufc":
        odd = next((at for at, entry in np.ndenumerate(array) if not isinstance(entry, Number)), None)
        where = f", with {array[odd]!r} at {name}{list(odd)}" if odd else ""
        raise TypeError(
            f"{name} must be an array of numbers, got {type(value).__name__} of {array.dtype}{where}"
        )
    if kind in "iu" and array.max(initial=0) < 2**63:
        return array.astype(np.int64)
    if kind in "uf":
        return array.astype(np.float32 if array.itemsize <= 4 else np.float64)
    return array.copy()

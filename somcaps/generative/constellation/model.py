"""The constellation model: objects as posed templates of points."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from somcaps._checks import check_choice, check_dtype, check_flag, check_int, check_number
from somcaps._precision import no_autocast
from somcaps.generative.constellation.appearance import PartAppearance, Traits
from somcaps.generative.constellation.explaining import check_size, explain
from somcaps.generative.constellation.frames import check_count, units, units_of_used, without_far
from somcaps.generative.constellation.inputs import read_scenes
from somcaps.generative.constellation.learning import learn
from somcaps.generative.constellation.reporting import Report, Variational
from somcaps.generative.constellation.result import ConstellationResult
from somcaps.generative.constellation.shapes import Query, list_shapes
from somcaps.generative.constellation.surprise import Found
from somcaps.generative.constellation.templates import Layout, check_templates, normalise

# The variational methods hold this many responsibilities for a scene at most.
MAX_RESPONSIBILITIES = 2**24
# Learning takes time in proportion to the cube of a scene's points.
MAX_POINTS_TO_LEARN = 512


class ConstellationModel(nn.Module):
    """Find objects in scenes of unlabelled points (Nazabal, Tsagkas and Williams, 2023).

    An object is a template of parts under a pose: a shift, a turn and a scale. Given the pose
    ``(x, y, a, b)``, the part ``(px, py)`` is seen at this place, plus noise::

        (x + a * px + b * py, y + a * py - b * px)

    Args:
        templates: One array of shape ``(parts, 2)`` for each object, in any units.
        copies: How often each template may occur in a scene: one number for all or a list, with None for any
            number. Copies are neighbours among the model's objects, as if they had all been listed.
        appearance: What the parts look like, if the points come with features.
        device: Where to keep the templates. Results are on the points' device.
        dtype: The templates' type. By default, the one they came in.

    Examples:
        >>> square, triangle = [(0, 0), (1, 0), (1, 1), (0, 1)], [(0, 1), (2, 0), (2, 2)]
        >>> model = ConstellationModel([square, triangle])
        >>> result = model.infer([(10, 10), (300, 90), (50, 10), (50, 50), (10, 50)])
        >>> result.objects
        tensor([ 0, -1,  0,  0,  0])
        >>> result.centres[0].round()
        tensor([30., 30.])
    """

    parts: Tensor
    # None in a model that was pickled without it, whose templates each occur once.
    _copies: tuple[int | None, ...] | None = None

    def __init__(
        self,
        templates: Sequence[Any],
        *,
        copies: int | Sequence[int | None] | None = 1,
        appearance: PartAppearance | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        tensors = check_templates(templates)
        self._copies = _check_copies(copies, len(tensors))
        given = tuple(len(template) for template in tensors)
        ids = self._template_ids().tolist()
        self.sizes = tuple(given[k] for k in ids)
        if appearance is not None and not isinstance(appearance, PartAppearance):
            raise TypeError(f"appearance must be a PartAppearance or None, got {type(appearance).__name__}")
        if appearance is not None and appearance.sizes != self.sizes:
            if appearance.sizes != given:
                raise ValueError(f"appearance must have the templates' sizes {given}, got {appearance.sizes}")
            means, loadings = appearance.means.split(given), appearance.loadings.split(given)
            appearance = PartAppearance(
                [means[k] for k in ids], [loadings[k] for k in ids], noise=appearance.noise
            )
        check_dtype(dtype)
        self.appearance = appearance
        normalised = [normalise(template, dtype) for template in tensors]
        self.register_buffer("parts", torch.cat([normalised[k] for k in ids]).to(device))

    @property
    def copies(self) -> tuple[int | None, ...]:
        """How often each of the templates that the model was given may occur; None for any number."""
        return self._copies or (1,) * len(self.sizes)

    @property
    def templates(self) -> list[Tensor]:
        """Each object's template, centred and with a root-mean-square radius of 1. Poses refer to these."""
        return list(self.parts.split(self.sizes))

    def infer(
        self,
        points: Any,
        mask: Any = None,
        *,
        radius: tuple[float, float] | None = None,
        false_alarm: float | None = None,
        mirror: bool = False,
        min_parts: int | None = None,
        method: Literal["ransac", "sinkhorn", "mixture"] = "ransac",
        features: Any = None,
        tolerance: float = 1.0,
        start: Literal["ransac", "random"] = "ransac",
        restarts: int = 5,
        seed: int = 0,
    ) -> ConstellationResult:
        """Explain each scene, independently of the others. The result carries no gradient.

        Args:
            points: A tensor, array or list in any units: a batch ``(B, M, 2)``, one scene ``(M, 2)``, or a
                list of scenes of different sizes, whose results are padded to the longest.
            mask: Like ``points`` without the last axis, True where a point is present. Other slots may hold
                anything, even NaN.
            radius: The smallest and largest root-mean-square radius of an object, in the points' units. It
                makes the search linear in the points, and a scene of more than 4,000 needs it.
            false_alarm: The share of scenes of pure clutter that may yield an object. By default it is 0.05,
                and a scene that is mostly objects is explained as a whole even if they are not surprising.
            mirror: Whether an object may be the mirror image of its template.
            min_parts: The fewest parts that make an object, at least 3; a smaller template needs all of its
                own. By default it is 3 in small scenes, and rises to two thirds of the parts in large ones.
            method: ``"ransac"`` searches over poses fixed by pairs of points. The others are variational:
                ``"sinkhorn"`` uses each part at most once, and ``"mixture"`` lets points share a part.
            features: Each point's appearance: like ``points``, with a last axis of size D. Without it, only
                geometry counts.
            tolerance: The farthest a point may lie from its part, in units of the object's radius.
            start: Where a variational method begins: at RANSAC's answer, or at random as in the paper.
            restarts: Random starts for each scene. The best ELBO wins.
            seed: Fixes the random starts. PyTorch's global generator is not touched.
        """
        check_choice("method", method, ("ransac", "sinkhorn", "mixture"))
        random = check_choice("start", start, ("ransac", "random")) == "random"
        tolerance, mirror = check_number("tolerance", tolerance, 0, strict=True), check_flag("mirror", mirror)
        restarts, seed = check_int("restarts", restarts), check_int("seed", seed, 0)
        radius, false_alarm = _check_radius(radius), _check_false_alarm(false_alarm)
        min_parts = None if min_parts is None else check_int("min_parts", min_parts, 3)
        if random and method == "ransac":
            raise ValueError("start='random' needs method 'sinkhorn' or 'mixture', got method='ransac'")
        searching = {"radius": radius, "false_alarm": false_alarm, "mirror": mirror, "min_parts": min_parts}
        for name, value in (searching | {"copies=None": None in self.copies}).items():
            if random and value:
                raise ValueError(f"{name} needs start='ransac', got start='random'")
        if features is not None and self.appearance is None:
            raise ValueError("features need a model built with appearance=PartAppearance(...), got none")
        scenes = read_scenes(
            points, mask, features, 0 if self.appearance is None else self.appearance.means.shape[1]
        )
        if random and method == "sinkhorn":
            reason = "from a random start, sinkhorn needs a part for every point; use start='ransac'"
            check_count(scenes.mask, len(self.parts), reason)
        if method != "ransac":
            limit = MAX_RESPONSIBILITIES // len(self.parts)
            limit = min(limit, math.isqrt(MAX_RESPONSIBILITIES)) if None in self.copies else limit
            check_count(
                scenes.mask, limit, f"{method} holds a matrix of points by parts; use method='ransac'"
            )

        objects = np.arange(len(self.sizes))
        layout, traits = self._lay_out(objects, features is not None)
        unbounded = np.array([count is None for count in self.copies])[self._template_ids()]
        supply = [math.inf if unbounded[kind].any() else len(kind) for kind in layout.kinds]
        shapes = list_shapes(layout, mirror, features is None)
        query = Query(shapes, supply, tolerance, radius, min_parts, false_alarm)
        if not random:
            check_size(scenes, query)
        with torch.inference_mode(), no_autocast(scenes.device), no_autocast(torch.device("cpu")):
            used = without_far(scenes.points, scenes.mask)
            scale = units(scenes.points, used)
            found = Found.join([], query.width) if random else explain(scenes, used, scale, query, traits)
            if unbounded.any():
                objects = _enough_objects(found, query, layout, unbounded)
                layout, traits = self._lay_out(objects, features is not None)
            report = Report(scenes, layout, traits, query)
            if not random:
                report.enter(found)
                used = report.matches >= 0
                scale = units_of_used(scenes.points, used, scale)
            if method == "ransac":
                report.score(scale)
            else:
                report.refine(
                    used, scale, Variational(method == "mixture", restarts if random else None, seed)
                )
        return report.result(self._template_ids()[objects])

    def _template_ids(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.copies)), [count or 1 for count in self.copies])

    def _lay_out(self, objects: np.ndarray, with_looks: bool) -> tuple[Layout, Traits | None]:
        """Return these of the model's objects in a row, on the CPU in double precision."""
        starts, sizes = np.cumsum([0, *self.sizes])[objects], np.array(self.sizes)[objects]
        index = torch.from_numpy(np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum()))
        parts = torch.view_as_complex(self.parts.detach().cpu().double()[index].contiguous())
        if not with_looks or self.appearance is None:
            return Layout(parts, sizes.tolist()), None
        buffers = self.appearance.means, self.appearance.loadings, self.appearance.noise
        traits = Traits(*(buffer.detach().cpu().double() for buffer in buffers)).select(index)
        return Layout(parts, sizes.tolist(), torch.cat([traits.means, traits.loadings.flatten(1)], 1)), traits

    def forward(self, points: Any, mask: Any = None, **options: Any) -> ConstellationResult:
        """The same as :meth:`infer`."""
        return self.infer(points, mask, **options)

    @classmethod
    def from_scenes(
        cls,
        points: Any,
        mask: Any = None,
        *,
        sizes: Sequence[int],
        copies: Sequence[int] | None = None,
        restarts: int = 5,
        steps: int = 20,
        tolerance: float = 1.0,
        seed: int = 0,
    ) -> "ConstellationModel":
        """Learn templates from unlabelled scenes, up to their rotation and the order of their parts.

        Args:
            points: As in :meth:`infer`, at most 512 in a scene.
            mask: As in :meth:`infer`.
            sizes: The number of parts in each shape to learn, at least 3.
            copies: How often each shape may occur in a scene; once, by default. Copies share a template
                and are neighbours among the model's objects.
            restarts: Initial templates to try. Those that explain the scenes best win.
            steps: The most EM steps from each.
            tolerance: As in :meth:`infer`.
            seed: Fixes the initial templates.
        """
        sizes = _check_counts("sizes", sizes, 3)
        copies = [1] * len(sizes) if copies is None else _check_counts("copies", copies, 1)
        if len(copies) != len(sizes):
            raise ValueError(f"copies must have {len(sizes)} entries, as sizes has, got {len(copies)}")
        restarts, steps = check_int("restarts", restarts), check_int("steps", steps)
        tolerance, seed = check_number("tolerance", tolerance, 0, strict=True), check_int("seed", seed, 0)
        scenes = read_scenes(points, mask)
        check_count(
            scenes.mask, MAX_POINTS_TO_LEARN, "learning takes cubic time, so cut the scene into tiles"
        )
        with no_autocast(scenes.device), no_autocast(torch.device("cpu")):
            return cls(learn(scenes, sizes, copies, restarts, steps, tolerance, seed))

    def extra_repr(self) -> str:
        return f"sizes={self.sizes}" + ("" if set(self.copies) == {1} else f", copies={self.copies}")


def _enough_objects(found: Found, query: Query, layout: Layout, unbounded: np.ndarray) -> np.ndarray:
    """Return the model's objects, with those of unknown number repeated as often as any scene needs."""
    repeats = np.ones(len(unbounded), int)
    kinds = np.array([shape.kind for shape in query.shapes])[found.shape]
    for kind, objects in enumerate(layout.kinds):
        most = np.bincount(found.scene[kinds == kind]).max(initial=0)
        repeats[objects[unbounded[objects].argmax()]] += max(0, most - len(objects))
    return np.repeat(np.arange(len(repeats)), repeats)


def _check_copies(copies: Any, templates: int) -> tuple[int | None, ...]:
    def check(name: str, value: Any) -> int | None:
        if value is None or (isinstance(value, float) and value == math.inf):
            return None
        if isinstance(value, (str, float)):
            raise TypeError(f"{name} must be an integer, or None for any number, got {value!r}")
        return check_int(name, value)

    copies = copies.tolist() if isinstance(copies, (Tensor, np.ndarray)) else copies
    if isinstance(copies, str) or not isinstance(copies, Sequence):
        return (check("copies", copies),) * templates
    if len(copies) != templates:
        raise ValueError(f"copies must have {templates} entries, as templates has, got {len(copies)}")
    return tuple(check(f"copies[{k}]", value) for k, value in enumerate(copies))


def _check_radius(radius: Any) -> tuple[float, float] | None:
    if radius is None:
        return None
    if (
        not hasattr(radius, "__len__")
        or isinstance(radius, str)
        or getattr(radius, "ndim", 1) != 1
        or len(radius) != 2
    ):
        raise TypeError(f"radius must be a pair (smallest, largest), got {radius!r}")
    low, high = (
        check_number(f"radius[{k}]", end.item() if getattr(end, "ndim", 1) == 0 else end, 0)
        for k, end in enumerate(radius)
    )
    if low >= high:
        raise ValueError(
            f"radius must be (smallest, largest) with room for noise between them, got {radius!r}"
        )
    return low, high


def _check_false_alarm(rate: Any) -> float | None:
    if rate is not None and check_number("false_alarm", rate, 0, strict=True) > 1:
        raise ValueError(f"false_alarm must be at most 1, got {rate}")
    return None if rate is None else float(rate)


def _check_counts(name: str, values: Any, minimum: int) -> list[int]:
    values = values.tolist() if isinstance(values, (Tensor, np.ndarray)) else values
    if not isinstance(values, Sequence) or len(values) == 0:
        raise TypeError(f"{name} must be a list with one integer for each shape, got {values!r}")
    return [check_int(f"{name}[{k}]", value, minimum) for k, value in enumerate(values)]

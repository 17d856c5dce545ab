"""Routing over local windows of a grid of capsules."""

from typing import ClassVar

import torch  # noqa: F401 (the examples use it)

from somcaps.layers.windows import CapsuleConvNd, geometry


class CapsuleConv1d(CapsuleConvNd):
    """`CapsuleConv2d` for signals and sequences, whose children are ``(B, L, num_types, child_dim)``."""

    _axes = 1
    _options: ClassVar = geometry(1)


class CapsuleConv2d(CapsuleConvNd):
    """One `CapsuleLayer`, applied to every window of a grid of capsules of any size.

    Each window is routed alone, with the same matrices. A child that lies in several windows votes fully in
    each: unlike in Hinton et al. (2018), parents at different positions do not compete for it.

    Args:
        num_types: Children at each position.
        child_dim: Their size.
        routing: Any `Router`. Its J parents are the types of the output.
        kernel_size: As in `torch.nn.Conv2d`.
        stride: Likewise.
        padding: Likewise, as numbers. Padded children are absent.
        dilation: Likewise.
        votes: "reduced" has a matrix for each place in the window, type and parent. "shared" has one for
            each place and type, and "tied" one for each type and parent. "matrix" is "reduced" with the
            poses of `MatrixVotes`. Or give a vote layer for the children of one window.
        gain: The sum of a window's votes starts about this many times the size of a child. The default
            is the router's ``stack_gain``; for ``EMRouting(poses=True)``, each vote starts a child's size.
        fused: As in `CapsuleLayer`.
        backend: Likewise.
        device: If given, the router is moved there too.
        dtype: If given, the router is converted too.

    Attributes:
        window: The `CapsuleLayer`. Its children are ordered by kernel row, kernel column, then type.

    Shape:
        - children: ``(B, H, W, num_types, child_dim)``, or the `Routed` of such a grid.
        - mask: ``(B, H, W)`` or ``(B, H, W, num_types)``, True where a child is present.
        - weights: Shaped like the mask; see `CapsuleLayer`. For matrix capsules, the last layer's scores.
        - output: `Routed` scores ``(B, *grid_size(H, W), J)`` and capsules ``(B, *grid_size(H, W), J, D)``.

    Examples:
        >>> from somcaps import DynamicRouting
        >>> layer = CapsuleConv2d(4, 8, DynamicRouting(5, 12), kernel_size=3, stride=2, padding=1)
        >>> layer(torch.randn(2, 6, 9, 4, 8)).capsules.shape
        torch.Size([2, 3, 5, 5, 12])
    """

    _axes = 2
    _options: ClassVar = geometry(2)


class CapsuleConv3d(CapsuleConvNd):
    """`CapsuleConv2d` for volumes, whose children are ``(B, depth, H, W, num_types, child_dim)``."""

    _axes = 3
    _options: ClassVar = geometry(3)

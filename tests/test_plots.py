import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from somcaps import SOMRouting, maps, plots
from tests.references.lattice import place

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
pyplot = pytest.importorskip("matplotlib.pyplot")

IMAGES = torch.linspace(0, 1, 48).view(2, 1, 4, 6)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def pixels(figure):
    return np.stack([ax.images[0].get_array() for ax in figure.axes])


def texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.slow
def test_matplotlib_is_loaded_only_to_draw():
    code = "import sys, somcaps; a = 'somcaps.plots' in sys.modules; import somcaps.plots; print(a, bool({'matplotlib', 'itables', 'sklearn'} & set(sys.modules)))"  # noqa: E501
    printed = subprocess.check_output([sys.executable, "-c", code], encoding="utf-8")
    assert printed.split() == ["False", "False"]


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="plot extra"):
        plots.wins(torch.ones(3))


def test_wins_draws_the_counts_and_marks_idle_parents():
    router = SOMRouting(4, 2)
    router.win_counts.copy_(torch.tensor([5, 0, 2, 0]))
    [ax] = plots.wins(router, names=list("abcd")).axes
    assert [bar.get_height() for bar in ax.patches] == [5, 0, 2, 0]
    assert texts(ax.get_xticklabels()) == list("abcd")
    assert list(ax.lines[0].get_xdata()) == [1, 3]
    assert ax.get_title() == "2 of 4 parents idle"


def test_wins_takes_soft_counts_and_many_parents():
    [ax] = plots.wins(torch.full((25,), 0.25, dtype=torch.bfloat16, requires_grad=True)).axes
    assert [bar.get_height() for bar in ax.patches] == [0.25] * 25
    assert len({bar.get_facecolor() for bar in ax.patches}) == 25
    assert not ax.lines


def test_winners_colours_each_position_by_its_total_and_leaves_ties_clear():
    assignments = torch.zeros(2, 2, 3, 2, 4)  # sample, row, column, type, parent
    assignments[0, 0, 2] = torch.tensor([[0.6, 0.4, 0, 0], [0, 0.5, 0.5, 0]])
    assignments[0, 1, 0, :, 3] = 1
    assignments[0, 1, 1] = 0.25
    assignments[1, 1, 2, 0, 0] = 1
    figure = plots.winners(IMAGES, assignments.flatten(1, 3), (2, 3), margin=1, names=list("abcd"))
    assert_allclose(pixels(figure), IMAGES[:, 0])
    [legend] = figure.legends
    keys = dict(zip("abd", [key.get_facecolor()[:3] for key in legend.legend_handles], strict=True))
    assert texts(legend.texts) == ["a", "b", "d"]
    assert len(set(keys.values())) == 3
    for ax, cells in zip(figure.axes, [{(0, 2): "b", (1, 0): "d"}, {(1, 2): "a"}], strict=True):
        tint = ax.images[1].get_array()
        assert set(zip(*tint[..., 3].nonzero(), strict=True)) == set(cells)
        assert_allclose([tint[cell][:3] for cell in cells], [keys[name] for name in cells.values()], 1e-6)
        assert list(ax.images[1].get_extent()) == [0.5, 4.5, 2.5, 0.5]
        assert (ax.get_xlim(), ax.get_ylim()) == ((-0.5, 5.5), (3.5, -0.5))


def test_winners_has_one_panel_an_image_even_if_nobody_wins():
    figure = plots.winners(torch.rand(5, 3, 4, 4), torch.zeros(5, 4, 1), 2)
    assert len(figure.axes) == 5
    assert not any(ax.images[1].get_array()[..., 3].any() for ax in figure.axes)


def paths(figure):
    return np.stack([line.get_xydata() for line in figure.axes[0].lines], 1)


def test_trajectories_in_one_or_two_dimensions_are_drawn_as_they_are():
    history = torch.randn(5, 3, 2)
    figure = plots.trajectories(list(history), names=list("abc"))
    assert_allclose(paths(figure), history)
    assert texts(figure.axes[0].texts) == list("abc")
    assert_allclose([label.xy for label in figure.axes[0].texts], history[-1])
    assert_allclose(paths(plots.trajectories(history[..., :1]))[:, 1], np.c_[range(5), history[:, 1, 0]])


def test_trajectories_in_a_tilted_plane_keep_their_distances():
    flat = torch.randn(5, 3, 2) * torch.tensor([5.0, 1.0])
    plane = torch.linalg.qr(torch.randn(6, 2)).Q
    drawn = torch.from_numpy(paths(plots.trajectories(flat @ plane.t() + 9))).flatten(0, 1)
    assert_allclose(torch.pdist(drawn), torch.pdist(flat.flatten(0, 1)), atol=1e-4)
    assert drawn[:, 0].var() > drawn[:, 1].var()


def test_reconstructions_lie_under_their_images_on_one_scale():
    figure = plots.reconstructions(IMAGES, IMAGES.flip(2).requires_grad_(), IMAGES / 2)
    assert_allclose(pixels(figure), torch.cat([IMAGES, IMAGES.flip(2), IMAGES / 2])[:, 0])
    assert [ax.get_ylabel() for ax in figure.axes[::2]] == ["input", "decoded 1", "decoded 2"]
    assert {ax.images[0].get_clim() for ax in figure.axes} == {(0, 1)}


def test_colour_bytes_are_drawn_in_colour():
    images = torch.randint(256, (1, 3, 4, 5), dtype=torch.uint8)
    figure = plots.reconstructions(images, images / 255)
    assert_allclose(pixels(figure), images.expand(2, -1, -1, -1).permute(0, 2, 3, 1) / 255, 1e-6)


def test_sweep_moves_one_dimension_of_one_capsule_in_eval_mode():
    # This decoder draws its input, if it is in eval mode.
    decoder = torch.nn.Sequential(torch.nn.Dropout(0.9), torch.nn.Unflatten(1, (1, 2)).eval())
    capsules = torch.tensor([[0.9, 0.9, 0.9], [0.3, 0.4, 0.5]])
    figure = plots.sweep(decoder, capsules, 1, [2, 0], offsets=[-0.1, 0.2])
    moved = [[0.3, 0.4, 0.4], [0.3, 0.4, 0.7], [0.2, 0.4, 0.5], [0.5, 0.4, 0.5]]
    assert_allclose(pixels(figure), [[[0, 0, 0], capsule] for capsule in moved], 1e-6)
    assert [ax.get_title() for ax in figure.axes[:2]] == ["-0.1", "+0.2"]
    assert [ax.get_ylabel() for ax in figure.axes[::2]] == ["dimension 2", "dimension 0"]
    assert [module.training for module in decoder.modules()] == [True, True, False]
    assert_allclose(capsules[1], [0.3, 0.4, 0.5])
    figure.canvas.draw()


def numbered_map(topology="rectangular", lattice=(2, 3)):
    """A map whose node j lies at j squared."""
    som = SOMRouting(lattice[0] * lattice[1], 1, metric="euclidean", lattice=lattice, topology=topology)
    som.parents.copy_(torch.arange(som.num_parents)[:, None] ** 2)
    return som


SOM, POINTS = numbered_map(), [[25], [0], [1], [1], [1], [9]]
TOPOLOGIES = pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])


@TOPOLOGIES
@pytest.mark.parametrize("lattice", [(2, 3), (1, 4), (4, 1), (1, 1)])
def test_u_matrix_has_a_cell_at_each_node_and_the_cells_tile_the_plane(topology, lattice):
    som = numbered_map(topology, lattice)
    ax = plots.u_matrix(som).axes[0]
    [cells] = ax.collections
    assert_allclose(cells.get_array(), maps.u_matrix(som).flatten())
    corners = np.stack([path.vertices[:-1] for path in cells.get_paths()])
    assert corners.shape[1] == (4 if topology == "rectangular" else 6)
    places = [place(node, lattice, topology)[::-1] for node in range(som.num_parents)]
    assert_allclose(corners.mean(1), places, atol=1e-9)
    for one, other in itertools.pairwise(corners[:3]):
        assert (np.abs(one[:, None] - other).sum(-1) < 1e-9).sum() == 2  # they share one side
    assert ax.yaxis_inverted()


def test_hit_map_leaves_idle_nodes_out_of_its_scale():
    ax = plots.hit_map(SOM, POINTS).axes[0]
    assert ax.collections[0].get_array().tolist() == [1, 3, None, 1, None, 1]
    assert ax.get_title() == "2 of 6 nodes idle"
    assert texts(ax.texts) == ["1", "3", "1", "1"]


def test_counts_are_left_out_where_they_could_not_be_read():
    _, ax = pyplot.subplots(figsize=(1, 1))
    assert not plots.hit_map(numbered_map(lattice=(20, 20)), POINTS, ax=ax).axes[0].texts


def test_value_map_shows_each_nodes_mean_without_the_gaps():
    ax = plots.value_map(SOM, POINTS, [7, None, 1, np.nan, 4, -2]).axes[0]
    assert ax.collections[0].get_array().tolist() == [None, 2.5, None, -2, None, 7]


@TOPOLOGIES
def test_nodes_are_curves_on_one_scale_in_their_cells(topology):
    som = SOMRouting(6, 5, metric="euclidean", lattice=(2, 3), topology=topology)
    curves = np.stack([line.get_xydata() for line in plots.nodes(som).axes[0].lines])
    offsets = curves - np.array([place(node, (2, 3), topology)[::-1] for node in range(6)])[:, None]
    assert np.abs(offsets).max() < 0.5
    assert (np.diff(offsets[..., 0]) > 0).all()
    assert np.corrcoef(offsets[..., 1].ravel(), som.parents.ravel())[0, 1] == pytest.approx(-1)  # y is down


def test_nodes_are_fields_in_their_own_units():
    som = SOMRouting(2, 6, metric="euclidean", lattice=(1, 2))
    som.parents.copy_(torch.arange(270.0, 282).view(2, 6))
    [image] = plots.nodes(som, (2, 3)).axes[0].images
    assert image.get_array().tolist() == [
        [270, 271, 272, None, 276, 277, 278],
        [273, 274, 275, None, 279, 280, 281],
    ]
    assert image.get_clim() == (270, 281)
    som.parents -= 274
    assert plots.nodes(som, (2, 3)).axes[0].images[0].get_clim() == (-7, 7)


def test_no_number_in_a_cell_can_be_mistaken_for_a_label():
    assert texts(plots.label_map(SOM, [[0], [25]], [2.0, 1.0]).axes[0].texts) == ["2", "1"]
    figure = plots.label_map(SOM, [[0], [25]], [1, 2020])
    assert (texts(figure.axes[0].texts), texts(figure.legends[0].texts)) == ([], ["1", "2020"])


@pytest.mark.parametrize(("low", "high"), [(0, 255), (270, 300), (-3, 3)])
def test_images_in_other_units_are_rescaled(low, high):
    ramp = torch.linspace(0, 1, 6).view(6, 1, 1, 1)
    images = low + (high - low) * ramp
    [drawn] = pixels(plots.nearest_inputs(SOM, SOM.parents, images))
    assert_allclose(drawn[::2, ::2].ravel(), ramp.ravel(), atol=1e-5)
    drawn = pixels(plots.reconstructions(images, (images + low) / 2))
    assert_allclose(np.ravel(drawn), torch.cat([ramp, ramp / 2]).ravel(), atol=1e-5)


@TOPOLOGIES
def test_label_map_writes_short_labels_in_their_cells(topology):
    figure = plots.label_map(numbered_map(topology), POINTS, torch.tensor([7, -1, 3, 7, 7, 3]))
    [ax] = figure.axes
    assert texts(ax.texts) == ["-1", "7", "3", "7"]
    places = [place(node, (2, 3), topology)[::-1] for node in (0, 1, 3, 5)]
    assert_allclose([text.get_position() for text in ax.texts], places, atol=1e-9)
    colours = [tuple(colour) for colour in ax.collections[0].get_facecolor()]
    assert [colours.index(colour) for colour in colours] == [0, 1, 2, 3, 2, 1]
    assert not figure.legends


def test_label_map_gives_long_labels_a_legend():
    names, numbers = ["cat", "dog", "eel"], [2, 0, 0, 2, 2, 0]
    for figure, eel in [
        (plots.label_map(SOM, POINTS, numbers, names=names), 2),
        (plots.label_map(SOM, POINTS, np.array(names, dtype=object)[numbers]), 1),
    ]:
        [ax], [legend] = figure.axes, figure.legends
        assert texts(ax.texts) == ["0", str(eel), "0", str(eel)]
        assert texts(legend.texts) == ["0: cat", f"{eel}: eel"]
        assert_allclose(
            [key.get_facecolor() for key in legend.legend_handles], ax.collections[0].get_facecolor()[:2]
        )


@pytest.mark.parametrize(("topology", "shift"), [("rectangular", 0), ("hexagonal", 2)])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy])
def test_nearest_images_lie_at_their_nodes(topology, shift, form):
    images, order = torch.randint(256, (6, 3, 2, 4), dtype=torch.uint8), torch.randperm(6)
    [drawn] = pixels(plots.nearest_inputs(numbered_map(topology), order[:, None] ** 2, form(images[order])))
    assert drawn.shape == (5, 14 + shift, 3)
    for node, image in enumerate(images):
        top, left = 3 * (node // 3), 5 * (node % 3) + shift * (node // 3)
        assert_allclose(drawn[top : top + 2, left : left + 4], image.permute(1, 2, 0) / 255, 1e-6)


def test_a_node_shows_the_nearest_of_its_own_inputs_or_none():
    points = [[20], [0], [6.4], [12.4], [0.2]]  # the third is nearest to node 3, but belongs to node 2
    figure = plots.nearest_inputs(SOM, points, ["long " * 20, *"abcd"])
    assert texts(figure.axes[0].texts) == [*"abc", "long long\nlong long\nlong long…"]
    [drawn] = pixels(plots.nearest_inputs(SOM, points, torch.arange(5.0).view(5, 1, 1, 1) / 8))
    assert_allclose(drawn[::2, ::2], [[1 / 8, 1, 2 / 8], [3 / 8, 0, 1]])


@pytest.mark.parametrize(
    "draw",
    [
        lambda names: plots.wins(torch.ones(2), names=names),
        lambda names: plots.winners(IMAGES, torch.eye(2)[:, None], 1, names=names),
        lambda names: plots.trajectories(torch.rand(3, 2, 2), names=names),
        lambda names: plots.reconstructions(IMAGES[:1], IMAGES[:1], names=names),
        lambda names: plots.label_map(SOM, [[0], [25]], names),
        lambda names: plots.nearest_inputs(SOM, [[0], [25]], names),
    ],
)
def test_the_users_text_stays_text(draw):
    names = ["$5_^_$6", "_other"]  # as a formula, the first would fail to draw
    figure = draw(names)
    figure.draw_without_rendering()
    written = " ".join(texts(figure.findobj(matplotlib.text.Text)))
    assert all(name in written for name in names)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.u_matrix(torch.ones(2, 3)), "som must be a SOMRouting"),
        (lambda: plots.label_map(SOM, POINTS, list("abcdef"), names="abcdef"), "labels must be integers if"),
        (lambda: plots.value_map(SOM, POINTS, list("abcdef")), "values must be numbers"),
        (lambda: plots.u_matrix(SOM, ax=[]), "ax must be one matplotlib Axes, got list"),
        (lambda: plots.nearest_inputs(SOM, POINTS, "abcdef"), "inputs must be images or"),
        (lambda: plots.nearest_inputs(SOM, POINTS, [IMAGES[0]] * 6), "images stacked in one tensor"),
    ],
)
def test_input_of_the_wrong_type_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.wins(torch.ones(2, 3)), "counts must have shape"),
        (lambda: plots.wins(torch.tensor([torch.nan])), "counts must be finite"),
        (lambda: plots.wins(torch.ones(3), names=["a"]), "names must be a sequence of 3"),
        (lambda: plots.winners(IMAGES, torch.ones(2, 7, 3), (2, 3)), "grid_size must divide the 7 votes"),
        (lambda: plots.winners(IMAGES, torch.ones(3, 6, 3), (2, 3)), r"assignments must have shape \(2, "),
        (lambda: plots.winners(IMAGES, torch.ones(2, 6, 3), (2, 3), margin=2), "margin must be under"),
        (lambda: plots.winners(IMAGES[0], torch.ones(1, 6, 3), (2, 3)), r"pass images\[:1\]"),
        (lambda: plots.trajectories([]), "history must be"),
        (lambda: plots.trajectories([torch.ones(2, 3)] * 2), "history must hold copies"),
        (lambda: plots.trajectories([torch.ones(2, 3), torch.ones(2, 4)]), "each of history must have shape"),
        (lambda: plots.reconstructions(IMAGES), "at least one batch"),
        (lambda: plots.reconstructions(IMAGES, IMAGES[:1]), "each of decoded must have shape"),
        (lambda: plots.reconstructions(IMAGES[:0], IMAGES[:0]), "images must not be empty"),
        (lambda: plots.reconstructions(torch.rand(1, 2, 4, 4), IMAGES), "1 or 3 channels, got 2"),
        (lambda: plots.sweep(torch.nn.Identity(), torch.ones(2, 3), 2, 0), "parent must be from 0 to 1"),
        (lambda: plots.sweep(torch.nn.Identity(), torch.ones(2, 3), 0, 3), "dimensions must be .* 0 to 2"),
        (lambda: plots.sweep(torch.nn.Identity(), torch.ones(2, 3), 0, 0, offsets=[]), "offsets must hold"),
        (lambda: plots.sweep(torch.nn.Identity(), torch.ones(2, 3), 0, 0), "the decoder's output"),
        (lambda: plots.value_map(SOM, POINTS, [1]), r"values must have shape \(6,\)"),
        (lambda: plots.nodes(SOM, (2, 2)), r"shape must hold the map's 1 columns, got \(2, 2\)"),
        (lambda: plots.clusters(SOM), "som must have clusters"),
        (lambda: plots.component_planes(SOM, "x"), r"columns must be among \['column 0'\], .* got 'x'"),
        (lambda: plots.component_planes(SOM, ax=[]), "ax must hold 1 Axes, one for each column, got 0"),
        (lambda: plots.component_planes(SOMRouting(1, 65, lattice=(1, 1))), "pick some of the 65 columns"),
        (lambda: plots.u_matrix(SOMRouting(4, 2)), "som must have a lattice"),
        (lambda: plots.hit_map(SOM, [[1, 2]]), r"points must have shape \(points, 1\)"),
        (lambda: plots.label_map(SOM, POINTS, np.arange(6) / 2), "labels must name classes, got 0.5"),
        (lambda: plots.label_map(SOM, POINTS, ["a"]), r"labels must have shape \(6,\)"),
        (lambda: plots.label_map(SOM, POINTS, range(6), names=["a"]), "names must be a sequence of 6"),
        (lambda: plots.nearest_inputs(SOM, POINTS, IMAGES), "each of the 6 points, got 2"),
        (lambda: plots.nearest_inputs(SOM, POINTS, torch.ones(6, 4, 4)), r"got \(6, 4, 4\)"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure_open(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not pyplot.get_fignums()

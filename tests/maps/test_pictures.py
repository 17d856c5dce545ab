"""The plots of an estimator, and what every plot promises: `ax=`, and tensors on any device."""

import functools
import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from somcaps import maps, plots
from tests.maps.accelerator import accelerator
from tests.references.lattice import place
from tests.test_plots import IMAGES, POINTS, SOM, TOPOLOGIES, numbered_map, pyplot, texts


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@functools.cache
def clustered(topology="rectangular"):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("sklearn")
    frame = pandas.DataFrame({"$5_^_$6": [0.0, 1, 20, 21] * 3, "metres": [1e3, 2e3, 9e3] * 4})
    return maps.SelfOrganizingMap((3, 4), topology=topology, standardize=True, n_clusters=3).fit(frame)


def test_component_planes_have_the_users_units_and_names():
    som = clustered()
    figure = plots.component_planes(som)
    figure.draw_without_rendering()
    assert [ax.get_title() for ax in figure.axes[:2]] == ["$5_^_$6", "metres"]
    assert_allclose([ax.collections[0].get_array() for ax in figure.axes[:2]], som.nodes_.T)
    assert 1e3 <= som.nodes_[:, 1].min() < som.nodes_[:, 1].max() <= 9e3
    _, axes = pyplot.subplots(2)
    plots.component_planes(som, ["metres", 0], ax=axes)
    assert [ax.get_title() for ax in axes] == ["metres", "$5_^_$6"]


@TOPOLOGIES
def test_clusters_are_outlined_and_named_over_the_u_matrix(topology):
    som = clustered(topology)
    ax = plots.clusters(som, names={2: "c", 0: "$a_^_$", 1: "b"}).axes[0]
    cells, borders = ax.collections
    assert_allclose(cells.get_array(), maps.u_matrix(som).flatten())
    places = np.array([place(node, (3, 4), topology)[::-1] for node in range(12)])
    expected = [
        (places[a] + places[b]) / 2
        for a, b in itertools.combinations(range(12), 2)
        if som.node_clusters_[a] != som.node_clusters_[b] and np.linalg.norm(places[a] - places[b]) < 1.01
    ]
    assert_allclose(np.mean(borders.get_segments(), 1), expected, atol=1e-9)
    named = [np.linalg.norm(places - text.get_position(), axis=1).argmin() for text in ax.texts]
    assert som.node_clusters_[named].tolist() == [0, 1, 2]
    assert texts(ax.texts) == ["$a_^_$", "b", "c"]
    ax.figure.draw_without_rendering()


@pytest.mark.filterwarnings("ignore:X has only gaps", "ignore:invalid value")
@pytest.mark.usefixtures("few_steps")
def test_a_pipeline_with_an_empty_column_is_drawn_in_the_users_units():
    pipeline, scalers = (pytest.importorskip(f"sklearn.{name}") for name in ("pipeline", "preprocessing"))
    rows = 280 + np.random.default_rng(0).normal(size=(30, 4)) * [1, np.nan, 1, 1]
    som = maps.SelfOrganizingMap((1, 2), n_clusters=2)
    model = pipeline.make_pipeline(scalers.StandardScaler(), som).fit(rows)
    expected = model[0].inverse_transform(som.nodes_)
    [image] = plots.nodes(model, (1, 4)).axes[0].images
    assert_allclose(np.delete(image.get_array().filled(np.nan), 4), expected.ravel())
    assert plots.component_planes(model, 1).axes[0].collections[0].get_array().mask.all()
    means = plots.value_map(model, rows, rows[:, 0]).axes[0].collections[0].get_array()
    assert_allclose(means, [rows[maps.best_nodes(model, rows) == node, 0].mean() for node in range(2)])
    assert len({line.get_color() for line in plots.nodes(model).axes[0].lines}) == 2
    pytest.importorskip("itables")
    assert '"values":[null,null]' in plots.explore(model, rows).html


#: Each takes a function that moves a tensor, and options.
SINGLE = {
    "wins": lambda to, **ax: plots.wins(to(torch.arange(2)), names=to(torch.tensor([7, 8])), **ax),
    "winners": lambda to, **ax: plots.winners(to(IMAGES[:1]), to(torch.eye(2)[None, :1]), 1, **ax),
    "trajectories": lambda to, **ax: plots.trajectories([to(torch.eye(3)), torch.ones(3, 3)], **ax),
    "u_matrix": lambda to, **ax: plots.u_matrix(moved(to), **ax),
    "clusters": lambda to, **ax: plots.clusters(clustered(), names=to(torch.arange(3)), **ax),
    "planes": lambda to, **ax: plots.component_planes(moved(to), to(torch.tensor(0)), **ax),
    "hit_map": lambda to, **ax: plots.hit_map(moved(to), torch.tensor(POINTS), **ax),
    "value_map": lambda to, **ax: plots.value_map(moved(to), torch.tensor(POINTS), to(torch.ones(6)), **ax),
    "curves": lambda to, **ax: plots.nodes(moved(to), **ax),
    "fields": lambda to, **ax: plots.nodes(moved(to), (1, 1), **ax),
    "label_map": lambda to, **ax: plots.label_map(
        SOM, to(torch.tensor(POINTS)), to(torch.arange(95, 101)), **ax
    ),
    "texts": lambda to, **ax: plots.nearest_inputs(
        moved(to), to(torch.tensor(POINTS)), to(torch.arange(6)), **ax
    ),
    "images": lambda to, **ax: plots.nearest_inputs(SOM, to(torch.tensor([[0], [9]])), to(IMAGES), **ax),
}
DECODED = {
    "reconstructions": lambda to: plots.reconstructions(to(IMAGES[:1]), IMAGES[1:]),
    "sweep": lambda to: plots.sweep(
        torch.nn.Unflatten(1, (1, 2)), to(torch.eye(2)), to(torch.tensor(1)), 0, offsets=to(torch.ones(1))
    ),
}


def moved(to):
    som = numbered_map()
    som.parents = to(som.parents)
    return som


def drawn(ax):
    """Return what the axes hold."""
    arrays = [each.get_array() for each in (*ax.images, *ax.collections)] + [
        line.get_xydata() for line in ax.lines
    ]
    words = [ax.get_title(), *texts(ax.texts), *texts(ax.get_xticklabels() if ax.patches else [])]
    return words, [None if each is None else each.tolist() for each in arrays]


@pytest.mark.parametrize("name", SINGLE)
def test_a_single_plot_draws_on_the_axes_that_it_is_given(name):
    figure = pyplot.figure()
    other, ax = figure.subfigures(2)[0].subplots(2)
    assert SINGLE[name](torch.clone, ax=ax) is figure
    assert (len(pyplot.get_fignums()), figure.legends, other.has_data()) == (1, [], False)
    assert drawn(ax) == drawn(SINGLE[name](torch.clone).axes[0])


@pytest.mark.parametrize("name", SINGLE | DECODED)
def test_tensors_may_be_on_any_device(name, device):
    plot = (SINGLE | DECODED)[name]
    expected = drawn(plot(torch.clone).axes[0])
    with accelerator(device) as (other, _):
        assert drawn(plot(lambda x: x.to(other)).axes[0]) == expected


@pytest.mark.parametrize("draw", [plots.label_map, plots.value_map, plots.nearest_inputs, maps.label_map])
def test_a_column_in_another_order_than_the_frame_is_refused(draw):
    rows = pytest.importorskip("pandas").DataFrame(np.arange(40.0).reshape(20, 2))
    som = maps.SelfOrganizingMap((2, 2), random_state=0).fit(rows)
    with pytest.raises(ValueError, match="must have the index of points"):
        draw(som, rows, rows[0].astype(int)[::-1])

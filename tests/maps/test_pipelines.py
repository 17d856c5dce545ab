"""A pipeline that ends in a map is measured and drawn as that map, on the rows as the user has them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somcaps import maps
from somcaps.maps.adapter import as_map
from tests.maps.tables import SelfOrganizingMap, blobs, frame

pytestmark = pytest.mark.usefixtures("few_steps")
compose, decomposition, impute, pipeline, preprocessing = (
    pytest.importorskip(f"sklearn.{name}")
    for name in ("compose", "decomposition", "impute", "pipeline", "preprocessing")
)
X, GROUPS = blobs()


def piped(*steps, table=None):
    som = SelfOrganizingMap((2, 3), random_state=0)
    return pipeline.make_pipeline(*steps, som).fit(frame(X) if table is None else table)


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_every_measure_reads_the_rows_through_the_steps(output):
    table = frame(X).assign(kind=np.array(list("xyz"))[GROUPS])
    encoder = preprocessing.OneHotEncoder(sparse_output=False)
    encode = compose.make_column_transformer((encoder, ["kind"]), remainder="passthrough")
    model = piped(encode, decomposition.PCA(2).set_output(transform=output), table=table)
    som, rows = model[-1], model[:-1].transform(table)
    for name in ("best_nodes", "novelty", "quantization_error", "topographic_error", "hit_map"):
        assert_array_equal(getattr(maps, name)(model, table), getattr(maps, name)(som, rows), strict=True)
    assert_array_equal(maps.nearest_inputs(model, table), maps.nearest_inputs(som, rows))
    assert_array_equal(maps.label_map(model, table, GROUPS), maps.label_map(som, rows, GROUPS))
    assert type(maps.u_matrix(model)) is np.ndarray


def test_nodes_are_shown_in_the_users_units_as_far_as_the_steps_can_be_undone():
    inner = pipeline.make_pipeline(preprocessing.StandardScaler(copy=False), decomposition.PCA(3))
    model = piped(impute.SimpleImputer(), "passthrough", inner)
    names, values = as_map(model).shown()
    assert names == list("abcd")
    assert_allclose(values, inner.inverse_transform(model[-1].nodes_))

    model = piped(preprocessing.StandardScaler(), preprocessing.FunctionTransformer(np.arcsinh))
    names, values = as_map(model).shown()
    assert names == [f"column {at}" for at in range(4)]
    assert_array_equal(values, model[-1].nodes_)


def test_a_pipeline_that_ends_in_something_else_is_refused():
    with pytest.raises(TypeError, match="Pipeline that ends in one, got StandardScaler"):
        maps.u_matrix(pipeline.make_pipeline(preprocessing.StandardScaler()))

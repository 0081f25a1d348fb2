"""ai.onnx.ml, on what skl2onnx exports and on single nodes."""

import warnings
from functools import partial

import jax
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import ensemble, impute, linear_model, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import jaxonnx
from tests.support import (
    assert_close,
    assert_matches,
    node_model,
    normal,
    run_onnxruntime,
    run_ours,
    run_reference,
)

ML = {"domain": "ai.onnx.ml", "opset": 1}
X, UNSEEN = normal(120, 4), normal(50, 4, seed=1)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2]
NAMES = np.array(["ant", "bee", "cat", "dog"])
CLASSIFIERS = {
    "forest": partial(ensemble.RandomForestClassifier, 10, random_state=0),
    "boosting": partial(ensemble.GradientBoostingClassifier, n_estimators=5, random_state=0),
    "logistic": linear_model.LogisticRegression,
    "svc_probabilities": partial(svm.SVC, probability=True, random_state=0),
    "svc_polynomial": partial(svm.SVC, kernel="poly", coef0=0.5),
}


def exported(estimator, x, y=None, input_type=None, **options):
    input_type = input_type or FloatTensorType([None, x.shape[1]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecations between scikit-learn and its exporter
        estimator.fit(x, y)
        return to_onnx(estimator, initial_types=[("x", input_type)], options=options or None, target_opset=18)


def assert_same(model, x, tolerance=1e-5):
    assert_close(run_ours(model, {"x": x}), run_onnxruntime(model, {"x": x}), tolerance, tolerance)


def classes(count):
    return np.digitize(SIGNAL, np.quantile(SIGNAL, np.arange(1, count) / count))


@pytest.mark.sweep_except(6)
@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize(("count", "strings"), [(2, False), (4, False), (2, True), (3, True)])
def test_classifiers(name, count, strings):
    y = NAMES[classes(count)] if strings else 10 * classes(count) + 1
    pipeline = make_pipeline(preprocessing.StandardScaler(), CLASSIFIERS[name]())
    assert_same(exported(pipeline, X, y, zipmap=strings), UNSEEN)


def test_boosting_with_many_classes():
    assert_same(exported(CLASSIFIERS["boosting"](), X, classes(12)), UNSEEN)


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.ExtraTreesRegressor(5, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=5, random_state=0),
        svm.SVR(),
        svm.SVR(kernel="sigmoid", gamma=0.1),
        svm.OneClassSVM(),
        make_pipeline(preprocessing.MinMaxScaler(), preprocessing.Normalizer(), linear_model.Ridge()),
        make_pipeline(
            preprocessing.RobustScaler(), preprocessing.Normalizer("l1"), preprocessing.Binarizer()
        ),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_regressors_and_transformers(estimator):
    assert_same(exported(estimator, X, SIGNAL), UNSEEN)


def test_imputer():
    holes = np.where(X > 1, np.nan, X)
    assert_same(exported(impute.SimpleImputer(), holes), holes)


def test_one_hot_of_strings_and_numbers():
    numbers = np.stack([classes(4), classes(3)], 1)
    encoder = partial(preprocessing.OneHotEncoder, handle_unknown="ignore", sparse_output=False)
    assert_same(exported(encoder(), numbers.astype(np.float32)), np.float32([[1, 2], [7, 0]]))
    model = exported(encoder(), NAMES[numbers].astype(object), input_type=StringTensorType([None, 2]))
    assert_same(model, np.array([["bee", "ant"], ["eel", "cat"]], object))


def test_text_pipeline():
    texts = np.array(["the cat sat", "a dog ran far", "the dog sat down", "cat and dog, far away"], object)
    pipeline = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), lowercase=False), linear_model.LogisticRegression()
    )
    model = exported(pipeline, texts, ["a", "b", "b", "c"], StringTensorType([None, 1]))
    assert_same(model, np.array([["the dog sat far away"], ["nothing known"], ["cat"]], object))


@pytest.mark.parametrize("name", ["logistic", "svc_probabilities"])
def test_probabilities_differentiate(name):
    pipeline = make_pipeline(preprocessing.StandardScaler(), CLASSIFIERS[name]())
    proto = exported(pipeline, X, classes(3), zipmap=False)
    model, x, direction = jaxonnx.load(proto), UNSEEN[:3], normal(3, 4)
    gradient = jax.jit(jax.grad(lambda x: model(x)[1][:, 0].sum()))(x)
    ahead, behind = (run_onnxruntime(proto, {"x": x + h * direction})[1][:, 0] for h in (1e-3, -1e-3))
    assert_close((gradient * direction).sum(1), (ahead - behind) / 2e-3, 1e-3, 1e-3)


def test_the_program_does_not_grow_with_the_trees():
    def size(trees):
        model = jaxonnx.load(exported(ensemble.RandomForestRegressor(trees, max_depth=3), X, SIGNAL))
        return str(jax.make_jaxpr(jax.vmap(model))(UNSEEN[:, None])).count(" = ")

    assert size(3) == size(40)


def stumps(**changes):
    """Two trees of one test each, whose leaves vote for two targets."""
    return {
        **{
            "nodes_treeids": [0, 0, 0, 4, 4, 4],
            "nodes_nodeids": [0, 1, 2] * 2,
            "nodes_featureids": [0, 0, 0, 1, 0, 0],
        },
        **{"nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"] * 2, "nodes_values": [0.0] * 6, "n_targets": 3},
        **{
            "nodes_truenodeids": [1, 0, 0] * 2,
            "nodes_falsenodeids": [2, 0, 0] * 2,
            "target_ids": [0, 1, 0, 0],
        },
        **{
            "target_treeids": [0, 0, 4, 4],
            "target_nodeids": [1, 2, 1, 2],
            "target_weights": [0.1, 0.2, 0.4, -0.3],
        },
        **ML,
        **changes,
    }


CORNERS = np.array([[a, b] for a in (-1, 0, 1, np.nan) for b in (-1, 0, 1)], np.float32)


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"nodes_modes": ["BRANCH_LT", "LEAF", "LEAF", f"BRANCH_{m}", "LEAF", "LEAF"]}
            for m in ("GT", "GTE", "EQ", "NEQ")
        ),
        *({"aggregate_function": name, "base_values": [1.0, 0, 0]} for name in ("AVERAGE", "MIN", "MAX")),
        *({"post_transform": name} for name in ("SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")),
        {"nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0]},
        {"n_targets": 20, "aggregate_function": "MIN"},
        {
            "nodes_values": None,
            "nodes_values_as_tensor": numpy_helper.from_array(np.ones(6, np.float32)),
            "opset": 3,
        },
    ],
)
def test_tree_attributes(changes):
    assert_matches(run_onnxruntime, "TreeEnsembleRegressor", [CORNERS], **stumps(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0, 1, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0, 1, 0, 0]}, "does not exist"),
        ({"nodes_featureids": [2] * 6}, "2 features"),
        ({"target_ids": [0, 3, 0, 0]}, "out of range"),
        ({"nodes_values": [0.0]}, "equal lengths"),
    ],
)
def test_broken_trees_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        run_ours(*node_model("TreeEnsembleRegressor", [CORNERS], **stumps(**changes)))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", [normal(3), np.array([[2], [0]])], {}),
        ("ArrayFeatureExtractor", [NAMES.astype(object)[None], np.array([3])], {}),
        ("FeatureVectorizer", [normal(2, 3), normal(2, 1)], {"inputdimensions": [2, 3]}),
        ("Normalizer", [np.float32([[-3, 1], [-3, -1], [0, 0]])], {}),
        (
            "Imputer",
            [np.array([[0, 5], [5, 1]])],
            {"imputed_value_int64s": [7, 8], "replaced_value_int64": 5},
        ),
        ("CategoryMapper", [np.array([5, 6])], {"cats_int64s": [6, 2], "cats_strings": ["a", "b"]}),
        ("CategoryMapper", [NAMES.astype(object)], {"cats_int64s": [6, 2], "cats_strings": ["cat", "b"]}),
        ("LabelEncoder", [np.array([1, 9])], {"classes_strings": ["a", "b"]}),
        (
            "LabelEncoder",
            [np.array([0, 1, 9])],
            {"keys_int64s": [2**32, 9], "values_floats": [0.5, 2], "opset": 2},
        ),
        (
            "LabelEncoder",
            [np.float32([np.nan, 2, -0.0, 5])],
            {"keys_floats": [2, np.nan, 0], "values_int64s": [3, 4, 5], "opset": 4},
        ),
        (
            "LinearClassifier",
            [X],
            {"coefficients": [1.0, 2, 3, 4], "intercepts": [0.5], "classlabels_ints": [5, 7], "outputs": 2},
        ),
        (
            "SVMRegressor",
            [X],
            {"coefficients": [1.0, 2, 3, 4], "rho": [0.5], "kernel_params": [0.0] * 3, "one_class": 1},
        ),
    ],
)
def test_single_nodes(op_type, inputs, attributes):
    assert_matches(run_onnxruntime, op_type, inputs, **ML | attributes)


def test_the_last_of_equal_keys_counts():
    options = ML | {"opset": 4, "keys_int64s": [1, 1], "values_int64s": [3, 4]}
    assert_matches(run_reference, "LabelEncoder", [np.array([1, 2])], **options)


def test_an_unknown_category_is_an_error_or_nan():
    proto, feeds = node_model("OneHotEncoder", [np.array([4, 5])], cats_int64s=[3, 4], zeros=0, **ML)
    model = jaxonnx.load(proto)
    with pytest.raises(ValueError, match="unknown category"):
        model.run(feeds)
    assert_close(jax.jit(model)(feeds["in0"]), np.float32([[0, 1], [np.nan, np.nan]]))


@pytest.mark.parametrize(
    ("op_type", "value", "attributes"),
    [
        ("DictVectorizer", {"a": 4.0, "c": 8.0, "q": 1.0}, {"string_vocabulary": ["c", "b", "a"]}),
        ("CastMap", {3: 1.5, 1: 2.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", {3: 1.5, 1: 2.5}, {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_maps_as_inputs(op_type, value, attributes):
    model, _ = node_model(op_type, [0], **ML, **attributes)
    key = TensorProto.STRING if op_type == "DictVectorizer" else TensorProto.INT64
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, helper.make_tensor_type_proto(1, [])))
    assert_close(run_ours(model, {"in0": value}), run_onnxruntime(model, {"in0": value}))

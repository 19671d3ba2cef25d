import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from estimators.saved_estimators import CASES, LABELS, X, continue_training, fit_case, get_outputs

import rachel
from rachel.core.serialization.migrations import FORMAT_VERSION, migrate_state
from rachel.core.serialization.model_file import to_bytes

DATA_DIRECTORY = Path(__file__).with_name("data")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def assert_outputs_match(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(actual[key], value, rtol=tolerance, atol=tolerance, err_msg=key)
        else:
            assert actual[key] == value, key


def assert_matches_release(estimator, name, version):
    expected = json.loads((DATA_DIRECTORY / f"format_{version}" / "expected.json").read_text())[name]
    assert type(estimator) is getattr(rachel, name.split("_")[0])
    np.testing.assert_equal({key: getattr(estimator, key) for key in CASES[name][0]}, CASES[name][0])
    assert_outputs_match(get_outputs(estimator, name), expected["saved"], 1e-6)
    assert_outputs_match(get_outputs(continue_training(estimator, name), name), expected["continued"], 1e-5)


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", CASES)
def test_saved_file_gives_same_outputs_and_continues_training(name, version):
    assert_matches_release(rachel.load(DATA_DIRECTORY / f"format_{version}" / f"{name}.rachel"), name, version)


@pytest.mark.parametrize(("name", "version"), [("PCA", 3), ("KMeans", 3), *((name, 4) for name in CASES)])
def test_saved_pickle_gives_same_outputs_and_continues_training(name, version):
    assert_matches_release(
        pickle.loads((DATA_DIRECTORY / f"format_{version}" / f"{name}.pickle").read_bytes()), name, version
    )


@pytest.mark.parametrize("name", CASES)
def test_pickle_holds_model_file_and_no_internal_name(name):
    estimator = fit_case(name)
    content = pickle.dumps(estimator)
    assert to_bytes(estimator) in content
    assert b"rachel.estimators" not in content + pickle.dumps(type(estimator)())
    copies = pickle.loads(content), copy.deepcopy(estimator), copy.copy(estimator)
    expected = get_outputs(continue_training(estimator, name), name)
    for restored in copies:
        assert vars(restored).keys() == vars(estimator).keys()
        assert get_outputs(continue_training(restored, name), name) == expected


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("LogisticRegression")])
def test_default_parameters_match_release_0_3(name):
    released = rachel.load(DATA_DIRECTORY / "format_3" / f"{name}.rachel")
    np.testing.assert_equal(type(released)(**CASES[name][0]).get_params(), released.get_params())


def test_format_3_penalty_none_becomes_infinite_c():
    state = {"options": {"penalty": None, "C": 1.0, "n_jobs": None}}
    assert migrate_state(3, "LogisticRegression", state)["options"] == {"C": np.inf}


class ShiftedClassifier(rachel.MLPClassifier):
    def __init__(self, shift=0):
        super().__init__(3, max_iter=3, random_state=np.random.RandomState(0))
        self.shift = shift


def select_first_rows(X, count, random_state):
    return X[:count]


def test_pickle_keeps_what_model_file_lacks():
    subclassed = ShiftedClassifier(5).fit(X, LABELS)
    restored = pickle.loads(pickle.dumps(subclassed))
    assert (type(restored), restored.shift) == (ShiftedClassifier, 5)
    assert copy.deepcopy(subclassed).shift == 5
    assert restored.random_state.rand() == subclassed.random_state.rand()
    np.testing.assert_array_equal(restored.predict_proba(X), subclassed.predict_proba(X))

    pca = rachel.PCA(1).set_output(transform="pandas").fit(X)
    assert pickle.loads(pickle.dumps(pca)).transform(X).columns.tolist() == ["pca0"]
    assert pickle.loads(pickle.dumps(rachel.KMeans(2, init=select_first_rows).fit(X))).init is select_first_rows

    dated = rachel.SGDClassifier(random_state=0).fit(X, (X[:, 0] > 0).astype(int).astype("datetime64[D]"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(dated)).predict(X), dated.predict(X))

    ridge = rachel.Ridge().fit(X, X[:, 0])
    ridge.coef_ = ridge.coef_[:2]  # a model file with this would not load
    assert pickle.loads(pickle.dumps(ridge)).coef_.shape == (2,)

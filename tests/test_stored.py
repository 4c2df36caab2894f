"""Objects that were pickled with the release open, and answer as they did."""

import pickle

import numpy as np
import pytest

from .stored.answers import ask, names, read


def assert_same(actual, expected, question):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), question
        for key in expected:
            assert_same(actual[key], expected[key], question)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind in "fc":
        rtol, atol = (1e-5, 1e-7) if expected.dtype == np.float32 else (1e-7, 1e-12)
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=question, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=question)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")  # scikit-learn's, in any other version.
@pytest.mark.parametrize("name", names())
def test_a_stored_object_answers_as_it_did(name):
    stored, argument, answers = read(name)
    if name.startswith(("estimator", "operator")):
        pytest.importorskip("sklearn" if name.startswith("estimator") else "lineax")
    opened = pickle.loads(stored)
    if "multi_class" in getattr(type(opened), "_parameter_constraints", ()):
        pytest.skip("stored under a later scikit-learn, which has dropped an attribute that this one reads")
    for moved in ("Cs_", "C_"):  # scikit-learn 1.10 reads these from fields that a fit under 1.9 lacks.
        if isinstance(getattr(type(opened), moved, None), property):
            del answers[moved]
    if name in ("Fit/diagonal", "Fit/difference", "Fit/matrix", "Fit/sparse matrix"):
        # The release estimated the noise from 11 spare rows, and overlooked the penalty's free direction.
        answers["predict_std"] *= (11 / 10) ** 0.5
    for when, thing in (("as stored", opened), ("stored again", pickle.loads(pickle.dumps(opened)))):
        for question, expected in answers.items():
            assert_same(ask(name, thing, question, argument), expected, f"{question}, {when}")

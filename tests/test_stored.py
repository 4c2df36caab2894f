"""Objects that were pickled with a release open, and answer as they did."""

import pickle

import jax
import numpy as np
import pytest

from .stored.answers import ARCHIVES, ask, names, read, without_x64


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


def assert_close_in_norm(actual, expected, question):
    """For float32, which a later version may compute with more digits."""
    if not (isinstance(expected, np.ndarray) and expected.dtype.kind == "f"):
        return assert_same(actual, expected, question)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), question
    assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected), question


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")  # scikit-learn's, in any other version.
@pytest.mark.parametrize("format, name", [(format, name) for format in ARCHIVES for name in names(format)])
def test_a_stored_object_answers_as_it_did(format, name):
    with jax.enable_x64(not without_x64(name)):
        check(format, name, assert_close_in_norm if without_x64(name) else assert_same)


def check(format, name, compare):
    stored, argument, answers = read(name, format)
    for library in ("sklearn", "lineax"):
        if library.encode() in stored:
            pytest.importorskip(library)
    opened = pickle.loads(stored)
    if "multi_class" in getattr(type(opened), "_parameter_constraints", ()):
        pytest.skip("stored under a later scikit-learn, which has dropped an attribute that this one reads")
    for moved in ("Cs_", "C_"):  # scikit-learn 1.10 reads these from fields that a fit under 1.9 lacks.
        if isinstance(getattr(type(opened), moved, None), property):
            del answers[moved]
    if format == 0 and name in ("Fit/diagonal", "Fit/difference", "Fit/matrix", "Fit/sparse matrix"):
        # The release estimated the noise from 11 spare rows, and overlooked the penalty's free direction.
        answers["predict_std"] *= (11 / 10) ** 0.5
    for when, thing in (("as stored", opened), ("stored again", pickle.loads(pickle.dumps(opened)))):
        for question, expected in answers.items():
            compare(ask(name, thing, question, argument), expected, f"{question}, {when}")

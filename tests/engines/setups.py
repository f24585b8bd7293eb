import pytest

from lab import models, tiny

needs_training = pytest.mark.skipif(
    models.default() in tiny.FAMILIES,
    reason=f"it needs a trained model, and {models.VARIABLE} names a tiny one",
)


def running(layout, *arguments, **settings):
    """A fixture that keeps one of the lab's layouts running for a class of tests."""

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        with layout(*arguments, logs=tmp_path_factory.mktemp("logs"), **settings) as deployment:
            yield deployment

    return engine

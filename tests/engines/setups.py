import pytest

from lab import llamacpp, models, tiny

TINY = models.default() in tiny.FAMILIES
needs_training = pytest.mark.skipif(
    TINY, reason=f"its pools are sized for a trained model, and {models.VARIABLE} names a tiny one"
)
needs_copying = pytest.mark.skipif(
    TINY and not models.default().endswith("-copy"),
    reason=f"it needs a model that repeats a marker, and {models.VARIABLE} names a seeded one",
)


def running(layout, *arguments, **settings):
    """A fixture that keeps one of the lab's layouts running for a class of tests."""
    if TINY and layout is not llamacpp.single:
        settings.setdefault("fork", True)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        with layout(*arguments, logs=tmp_path_factory.mktemp("logs"), **settings) as deployment:
            yield deployment

    return engine

from dataclasses import dataclass

import pytest

from kvfence.catalog.discover import discover

ONE = "from types import SimpleNamespace\nCHECK = SimpleNamespace(id={!r})"


@dataclass
class Check:
    id: str


@pytest.fixture
def found(tmp_path, monkeypatch):
    def find(**modules):
        (package := tmp_path / tmp_path.name).mkdir()
        for name, text in {"__init__": "", **modules}.items():
            (package / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return list(discover(package.name, Check))

    return find


def test_each_module_but_a_helper_gives_one(found):
    assert found(b=ONE.format("two"), a=ONE.format("one"), _helper="") == ["one", "two"]


@pytest.mark.parametrize("second", ["", ONE.format("one")], ids=["none", "twice"])
def test_no_module_is_silently_left_out(found, second):
    with pytest.raises(ValueError, match=r"\.b needs a CHECK"):
        found(a=ONE.format("one"), b=second)

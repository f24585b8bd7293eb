from functools import partial

import pytest

from tests.clients import mock
from tests.gateway.rig import SECRET


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)
    return partial(mock.gateway, tmp_path)

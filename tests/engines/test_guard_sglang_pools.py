"""The guard on SGLang's own pool classes, for the layouts that the lab's model does not have."""

import os
import subprocess
from pathlib import Path

import pytest

from lab import plugins
from lab.sglang.installer import install_with_model
from lab.sglang.layouts import VARIABLES
from lab.sglang.recipe import VERSIONS

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("version", VERSIONS)
def test_pools_and_ranks(version, tmp_path):
    environment, _ = install_with_model(version)
    script = Path(__file__).with_name("sglang_pools.py")
    done = subprocess.run(
        [environment / "bin/python", "-P", script, tmp_path / "meeting"],
        env={**os.environ, **VARIABLES, **plugins.environment("off"), "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        text=True,
        timeout=300,
    )
    assert done.stdout.splitlines()[-3:] == [
        "2 ranks agree",
        "12 pools pass",
        "the cache layout ScaledPool is not covered",
    ]

import multiprocessing
import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from kvfence.verify import workers
from kvfence.verify.workers import Crash, run_all


@pytest.mark.parametrize("cores", [1, 2])
def test_a_crash_spoils_only_its_own_job(monkeypatch, cores):
    monkeypatch.setattr(workers, "_cores", lambda: cores)
    results = dict(run_all([partial(os._exit, 9), partial(int, "x"), partial(int, "7")]))
    assert results[0] == Crash("its process ended with status 9")
    assert "ValueError" in results[1].reason
    assert results[2] == 7
    assert not multiprocessing.active_children()


_ENDLESS = """
import signal
from kvfence.verify.workers import run_all
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in run_all([int, signal.pause, signal.pause]):
    print("started", flush=True)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(how):
    with subprocess.Popen([sys.executable, "-c", _ENDLESS], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"started\n"
        parent.send_signal(how)
        # The workers share the pipe, so it closes only when all of them have ended.
        assert parent.communicate(timeout=60)[0] == b""

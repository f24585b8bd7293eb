"""SGLang's launcher, made to fork its scheduler and detokenizer: `forking.py ARGUMENTS`.

Spawned, as SGLang has them, each would import torch and SGLang again, which is most of a start.
A script for the engine's environment; the lab never imports it.
"""

import gc
import multiprocessing
import os
import runpy
from unittest.mock import patch


def _collect_only_what_is_new() -> None:
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    # Imports make a million lasting objects, which each collection would walk again.
    gc.disable()
    os.register_at_fork(before=_collect_only_what_is_new)
    multiprocessing.set_start_method("fork")
    with patch.object(multiprocessing, "set_start_method"):
        runpy.run_module("sglang.launch_server", run_name="__main__")

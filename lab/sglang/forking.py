"""SGLang's launcher, made to fork its scheduler and detokenizer: `forking.py ARGUMENTS`.

Spawned, as SGLang has them, each would import torch and SGLang again, which is most of a start.
A script for the engine's environment; the lab never imports it.
"""

import multiprocessing
import runpy
from unittest.mock import patch

if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    with patch.object(multiprocessing, "set_start_method"):
        runpy.run_module("sglang.launch_server", run_name="__main__")

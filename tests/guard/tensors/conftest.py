import os

import pytest


@pytest.fixture
def device():
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    return torch.device(os.environ.get("KVFENCE_TEST_DEVICE", "cpu"))

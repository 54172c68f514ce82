"""Settings for every test. pytest puts this folder on the path, so any test can `import tiny`."""

import pytest
import torch
from hypothesis import settings

torch.set_num_threads(1)  # the models are tiny, and pytest-xdist gives each core a worker

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield

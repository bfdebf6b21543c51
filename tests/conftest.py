"""Fixtures for all tests, and the settings of a parallel run."""

import os

import numpy as np
import pytest
from hypothesis import settings

from unspeckle.simulation.scenes import simulate_indexed_scene

THREAD_COUNT_VARIABLES = (
    "PYTHON_CPU_COUNT",  # os.process_cpu_count, and through it ONNX Runtime and Dask
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)
# These packages have the longest files. Started last, one would leave the other workers idle.
SLOW_PACKAGES = ("training", "networks", "evaluation")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Divide the cores between the workers, which inherit this environment."""
    thread_count = max(os.process_cpu_count() // len(specs), 1)
    os.environ.update(dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count)))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in SLOW_PACKAGES)


@pytest.fixture(scope="session")
def scene():
    """A simulated holography scene of 150 x 190 pixels. Tests must not modify it."""
    return simulate_indexed_scene((150, 190), "holography", 3, 0)


@pytest.fixture
def noisy(scene):
    """A copy of the wrapped, noisy phase of `scene`."""
    return scene.phase.copy()


@pytest.fixture
def fringes():
    """A smooth map of about nine fringes, unwrapped."""
    y, x = np.mgrid[:120, :160]
    return 0.21 * x - 0.13 * y + 9 * np.exp(-((x - 70) ** 2 + (y - 50) ** 2) / 900)

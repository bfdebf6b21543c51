import numpy as np
import pytest

from unspeckle.evaluation.papers.tuning import minimise_error


def test_descent_finds_the_minimum_within_the_step_limit():
    def compute_error(options):
        return 1 + np.log2(options["a"] / 4) ** 2 + np.log2(options["b"] / 100) ** 2

    assert minimise_error(compute_error, {"a": 8, "b": 1}, 4) == pytest.approx({"a": 4, "b": 4})

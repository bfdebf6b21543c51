import numpy as np
import pytest

from unspeckle import InputError, denoise
from unspeckle.models.runtime import WEIGHTS_DIRECTORY, load_model


@pytest.mark.parametrize("working_directory", [".", "models"])
def test_external_data_is_never_read(tmp_path, monkeypatch, working_directory):
    onnx_ir = pytest.importorskip("onnx_ir")
    path = tmp_path / "models" / "model.onnx"
    path.parent.mkdir()
    onnx_ir.save(onnx_ir.load(WEIGHTS_DIRECTORY / "fast.onnx"), path, external_data="model.data")
    (tmp_path / "model.data").write_bytes(path.with_suffix(".data").read_bytes())
    monkeypatch.chdir(tmp_path / working_directory)
    with pytest.raises(InputError, match="external data"):
        denoise(np.zeros((8, 8)), method="fast", model=path)


def test_a_missing_model_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        load_model("default", tmp_path / "absent.onnx")


def test_a_failed_allocation_is_a_memory_error(monkeypatch):
    def fail_allocation(*_arguments):
        raise RuntimeError("Failed to allocate memory for requested buffer of size 4096")

    monkeypatch.setattr(load_model("default"), "_engine", fail_allocation)
    with pytest.raises(MemoryError):
        denoise(np.zeros((8, 8)))

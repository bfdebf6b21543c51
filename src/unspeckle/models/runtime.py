"""Loading and running trained models. docs/training.md specifies the model file."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError, PathNotFoundError
from unspeckle.core.extras import require_extra
from unspeckle.core.validation import check_device_name
from unspeckle.networks.metadata import FORMAT_VERSION

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
MAX_THREAD_COUNT = 8  # the layers are too small to occupy more threads

type ModelFile = str | os.PathLike[str] | None  # None selects the shipped model
type Engine = Callable[[list[str], dict[str, FloatArray]], list[FloatArray]]

_worker_count = ContextVar("worker_count", default=1)


class Model:
    """A loaded model file. ONNX Runtime runs it on the CPU, and PyTorch on a GPU.

    Attributes:
        network: The name of the architecture, such as "default".
        halo: The overlap in pixels that a tile needs on each side.
        stride: The period in pixels of the network's shift equivariance.
        output_names: The outputs that the file defines.
        training: The record of the training run, parsed from JSON.
        sha256: The hash of the file.
        supports_batches: Whether `run_batch` accepts more than one map.
    """

    def __init__(self, path: Path, device: str, worker_count: int) -> None:
        # ONNX Runtime sends telemetry over the network unless this is set before its import.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures are raised as exceptions
        core_count = os.process_cpu_count() or 1
        options.intra_op_num_threads = min(max(core_count // worker_count, 1), MAX_THREAD_COUNT)
        # A memory pattern duplicates the arena for each map size, and is no faster.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # External tensors are outside the hash, and by default resolve against the working
        # directory. Nothing resolves below a regular file, so a model that has any fails to load.
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path)
        )
        content = path.read_bytes()
        try:
            session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            metadata = session.get_modelmeta().custom_metadata_map
            version = int(metadata["unspeckle_format"])
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base
            _raise_if_out_of_memory(error)
            raise InputError(
                f"{path} is not an unspeckle model, or keeps weights in an external data file; "
                "pass a single file written by `unspeckle train`"
            ) from error
        if version > FORMAT_VERSION:
            raise InputError(f"{path} is a model of the newer format {version}; upgrade unspeckle")
        self.halo = int(metadata["halo"])
        self.stride = int(metadata["stride"])
        self.training: dict[str, Any] = json.loads(metadata["training"])
        self.network: str = self.training["recipe"]["network"]
        self.output_names: list[str] = [output.name for output in session.get_outputs()]
        self.sha256 = hashlib.sha256(content).hexdigest()
        self.supports_batches = device != "cpu"
        self._engine: Engine = (
            _build_torch_engine(self.network, path, device) if device != "cpu" else session.run
        )

    def run(self, output_names: list[str], **inputs: FloatArray) -> list[FloatArray]:
        """Run the model on one map.

        Args:
            output_names: The outputs to compute.
            **inputs: Arrays of shape [rows, columns] or [channels, rows, columns].

        Returns:
            The first channel of each output, with shape [rows, columns].
        """
        batch: dict[str, FloatArray] = {
            name: np.ascontiguousarray(values, np.float32).reshape(1, -1, *values.shape[-2:])
            for name, values in inputs.items()
        }
        return [output[0, 0] for output in self.run_batch(output_names, batch)]

    def run_batch(self, output_names: list[str], inputs: dict[str, FloatArray]) -> list[FloatArray]:
        """Run the model on a batch, whose size must be 1 unless `supports_batches` is true.

        Args:
            output_names: The outputs to compute.
            inputs: Float32 arrays of shape [maps, channels, rows, columns], by input name.

        Returns:
            Each output, with shape [maps, channels, rows, columns].
        """
        try:
            return self._engine(output_names, inputs)
        except Exception as error:
            _raise_if_out_of_memory(error)
            raise


@contextmanager
def limit_model_threads(worker_count: int) -> Iterator[None]:
    """Give each model that the calling thread loads 1 / `worker_count` of the cores."""
    token = _worker_count.set(_worker_count.get() * worker_count)
    try:
        yield
    finally:
        _worker_count.reset(token)


def load_model(network: str, file: ModelFile = None, device: str = "cpu") -> Model:
    """Load a model, or return it from the cache.

    Args:
        network: The name of the architecture.
        file: A model file of that architecture; None selects the shipped one.
        device: "cpu" or "cuda".
    """
    check_device_name(device)
    model = _open_model(WEIGHTS_DIRECTORY / f"{network}.onnx" if file is None else file, device)
    if model.network != network:
        raise InputError(
            f"{file} holds the {model.network} network, not {network}; use method {model.network!r}"
        )
    return model


def has_model(method: str) -> bool:
    """Return whether the de-noising `method` is a trained network."""
    return (WEIGHTS_DIRECTORY / f"{method}.onnx").exists()


def get_model_hash(method: str, file: ModelFile) -> str:
    """Return the SHA-256 of `file` or of the shipped model; "" if `method` has no model."""
    return load_model(method, file).sha256 if has_model(method) else ""


def assign_model_file(method: str, file: ModelFile) -> tuple[ModelFile, ModelFile]:
    """Assign `file` to the default network or to `method`, where both run.

    Returns:
        The file of the default network, and the file of `method`.
    """
    if file is not None and method != "default" and _open_model(file).network == method:
        return None, file
    return file, file if method == "default" else None


def _raise_if_out_of_memory(error: Exception) -> None:
    """ONNX Runtime and PyTorch identify a failed allocation only by its message."""
    markers = ("bad_alloc", "bad allocation", "failed to allocate", "out of memory")
    if isinstance(error, MemoryError) or any(text in str(error).lower() for text in markers):
        raise MemoryError("not enough memory to run the network") from error


def _open_model(file: str | os.PathLike[str], device: str = "cpu") -> Model:
    path = Path(file).resolve()
    if not path.is_file():
        raise PathNotFoundError(f"the model file {file} does not exist")
    worker_count = _worker_count.get() if device == "cpu" else 1
    return _load_cached_model(path, path.stat().st_mtime_ns, device, worker_count)


@lru_cache(maxsize=6)
def _load_cached_model(path: Path, _modified_ns: int, device: str, worker_count: int) -> Model:
    return Model(path, device, worker_count)


def _build_torch_engine(network: str, path: Path, device: str) -> Engine:
    with require_extra("cuda", "device='cuda'"):
        devices = import_module("unspeckle.networks.devices")
    engine: Engine = devices.TorchEngine(network, path, device)
    return engine

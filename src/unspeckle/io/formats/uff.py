"""Deflection shapes and modes in the Universal File Format, for modal-analysis programs."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from unspeckle.core.arrays import ComplexArray
from unspeckle.core.exceptions import InputError
from unspeckle.io.registry import Format, Writer

if TYPE_CHECKING:
    from xarray import Dataset

type _Dataset = dict[str | int, object]

_MAX_NODE_COUNT = 2500
# The codes of the format.
_SI_UNITS = 1
_THIN_SHELL_QUADRILATERAL = 94
_COMPLEX_EIGENVALUE = 3
_FREQUENCY_RESPONSE = 5
_TRANSLATION_VECTOR = 2
_AUTO_SPECTRUM = 2
_GENERAL = 1
_DISPLACEMENT = 8
_FREQUENCY = 18
_Z_TRANSLATION = 3


def write_uff(path: Path, result: Dataset) -> None:
    """Write the datasets 164 (units), 15 (nodes), 2412 (elements), 55 (shapes) and 58 (spectrum).

    Args:
        path: The file to write.
        result: From `vibration` or `find_modes`, with the motion and the coordinates in metres.
    """
    import pyuff

    is_vibration = "spectrum" in result or "mode" in result.coords
    if not is_vibration or result.amplitude.units != "m" or result.x.units != "m":
        raise InputError(
            "UFF holds the vibration or the modes of a displacement that was measured with a "
            "wavelength and a pixel_size"
        )
    shapes = (result.amplitude * np.exp(1j * result.phase)).to_numpy()
    shapes = shapes.reshape(-1, *shapes.shape[-2:])
    valid = np.isfinite(shapes).all(0)
    stride = max(math.ceil(math.sqrt(valid.sum() / _MAX_NODE_COUNT)), 1)
    is_node = valid[::stride, ::stride]
    rows, columns = (stride * indices for indices in np.nonzero(is_node))
    if not len(rows):
        raise InputError("the result has no valid pixel to write as a UFF node")
    node_labels = np.cumsum(is_node).reshape(is_node.shape) * is_node  # from 1; 0 is no node
    shapes = shapes[:, rows, columns]
    datasets: list[_Dataset] = [
        {
            "type": 164,
            "units_code": _SI_UNITS,
            "units_description": "SI: Meter (newton)",
            "length": 1,
            "force": 1,
            "temp": 1,
            "temp_offset": 273.15,
        },
        {
            "type": 15,
            "node_nums": node_labels[is_node],
            "x": result.x.to_numpy()[columns],
            "y": -result.y.to_numpy()[rows],  # upwards, so that z points to the camera
            "z": np.zeros(len(rows)),
        },
    ]
    if elements := _build_elements(node_labels):
        datasets.append({"type": 2412, _THIN_SHELL_QUADRILATERAL: elements})
    if "spectrum" in result:
        header = {
            "id1": "Operating deflection shape",
            "analysis_type": _FREQUENCY_RESPONSE,
            "freq_step_n": 1,
            "freq": result.attrs["frequency"],
        }
        datasets.append(_build_shape_dataset(shapes[0], header))
        datasets.append(_build_spectrum_dataset(result, int(abs(shapes[0]).argmax()) + 1))
    else:
        parameters = (np.atleast_1d(result[x]) for x in ("mode", "frequency", "damping_ratio"))
        for shape, number, frequency, damping in zip(shapes, *parameters, strict=True):
            header = {
                "id1": f"Mode {number}",
                "analysis_type": _COMPLEX_EIGENVALUE,
                "mode_n": number,
                "eig": 2 * math.pi * frequency * complex(-damping, math.sqrt(1 - damping**2)),
            }
            datasets.append(_build_shape_dataset(shape, header))
    try:
        pyuff.UFF(str(path)).write_datasets(datasets, mode="overwrite")
    except Exception as error:  # pyuff raises a bare Exception in place of an OSError
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause or error from None


def _build_elements(node_labels: NDArray[np.integer]) -> list[dict[str, object]]:
    """Connect each cell of four nodes, anticlockwise as seen from the camera."""
    corners = np.stack(
        [node_labels[1:, :-1], node_labels[1:, 1:], node_labels[:-1, 1:], node_labels[:-1, :-1]], -1
    )
    return [
        {
            "element_nums": label,
            "fe_descriptor": _THIN_SHELL_QUADRILATERAL,
            "phys_table": 1,
            "mat_table": 1,
            "color": 7,
            "num_nodes": 4,
            "nodes_nums": nodes,
        }
        for label, nodes in enumerate(corners[corners.all(-1)].tolist(), 1)
    ]


def _build_shape_dataset(shape: ComplexArray, header: dict[str, object]) -> _Dataset:
    dataset: _Dataset = {
        "type": 55,
        "data_ch": _TRANSLATION_VECTOR,
        "spec_data_type": _DISPLACEMENT,
        "load_case": 1,
        "node_nums": np.arange(1, len(shape) + 1),
        "r1": np.zeros_like(shape),
        "r2": np.zeros_like(shape),
        "r3": shape,
    }
    dataset.update(header.items())
    return dataset


def _build_spectrum_dataset(result: Dataset, node_label: int) -> _Dataset:
    """The format ties each function to a node, and reads unit exponents only for general data."""
    return {
        "type": 58,
        "id1": "Squared amplitude, mean over the object",
        "id2": "Assigned to the node of the largest amplitude",
        "func_type": _AUTO_SPECTRUM,
        "rsp_node": node_label,
        "rsp_dir": _Z_TRANSLATION,
        "ref_node": node_label,
        "ref_dir": _Z_TRANSLATION,
        "abscissa_spacing": 1,
        "abscissa_spec_data_type": _FREQUENCY,
        "abscissa_axis_units_lab": "Hz",
        "ordinate_spec_data_type": _GENERAL,
        "ordinate_len_unit_exp": 2,
        "ordinate_axis_units_lab": "m^2",
        "x": result["frequency"].to_numpy(),
        "data": result.spectrum.to_numpy() ** 2,
    }


FORMAT = Format("UFF", result_writer=Writer(write_uff, (".uff", ".unv"), "modal"))

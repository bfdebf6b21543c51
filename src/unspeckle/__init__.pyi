from . import metrics
from .acquisition.holograms import Reconstruction, reconstruct
from .acquisition.sideband import Sideband, find_sideband
from .acquisition.states import phase_change
from .acquisition.stepping import StepMismatchWarning, field_from_frames, phase_from_frames
from .core.exceptions import (
    AmbiguousInputError,
    FileError,
    InputError,
    InputTypeError,
    MissingDependencyError,
    NotInspectableError,
    UnspeckleError,
)
from .denoising.estimation import Estimate, estimate
from .denoising.methods import denoise
from .evaluation.scoring import evaluate
from .inspection.indications import Indication
from .inspection.verdict import ExitStatus, Inspection, Verdict
from .io.frames import read_frames
from .io.reading import read_mask, read_phase
from .io.results import load_result, save_result
from .io.writing import write_phase
from .measurement.sensitivity import displacement, displacement_sigma
from .measurement.shear import integrate_slope, integrate_slope_sigma, slope
from .unwrapping.levelling import level
from .unwrapping.solving import SeparateRegionsWarning, label_regions, unwrap
from .visualization.animation import save_animation
from .visualization.plots import plot
from .visualization.reconstruction import plot_reconstruction
from .visualization.report.batch import BatchResult, inspect_batch
from .visualization.report.pages import write_report
from .workflows.inspection.part import find_defects, inspect_part, inspect_series, inspect_views
from .workflows.measurement import measure, measure_files
from .workflows.reconstruction import preview_reconstruction
from .workflows.series.denoising import denoise_series
from .workflows.series.lazy import open_series
from .workflows.series.measuring import measure_series
from .workflows.series.streams import process_stream
from .workflows.series.vibration import find_modes, vibration
from .workflows.series.watching import watch_directory
from .workflows.settings import Settings

__version__: str
__all__ = [
    "AmbiguousInputError",
    "BatchResult",
    "Estimate",
    "ExitStatus",
    "FileError",
    "Indication",
    "InputError",
    "InputTypeError",
    "Inspection",
    "MissingDependencyError",
    "NotInspectableError",
    "Reconstruction",
    "SeparateRegionsWarning",
    "Settings",
    "Sideband",
    "StepMismatchWarning",
    "UnspeckleError",
    "Verdict",
    "denoise",
    "denoise_series",
    "displacement",
    "displacement_sigma",
    "estimate",
    "evaluate",
    "field_from_frames",
    "find_defects",
    "find_modes",
    "find_sideband",
    "inspect_batch",
    "inspect_part",
    "inspect_series",
    "inspect_views",
    "integrate_slope",
    "integrate_slope_sigma",
    "label_regions",
    "level",
    "load_result",
    "measure",
    "measure_files",
    "measure_series",
    "metrics",
    "open_series",
    "phase_change",
    "phase_from_frames",
    "plot",
    "plot_reconstruction",
    "preview_reconstruction",
    "process_stream",
    "read_frames",
    "read_mask",
    "read_phase",
    "reconstruct",
    "save_animation",
    "save_result",
    "slope",
    "unwrap",
    "vibration",
    "watch_directory",
    "write_phase",
    "write_report",
]

"""The `unspeckle` command. Each command's module is imported only when it runs."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from unspeckle import __version__
from unspeckle.cli.terminal import print_diagnostic, print_log_records
from unspeckle.core.exceptions import UnspeckleError

ERROR_STATUS = 1
USAGE_STATUS = 2
_VERBOSE_FLAG = "--verbose"
# (module of this package, function and command name, summary)
_COMMANDS = (
    ("measuring", "measure", "Measure a deformation from frames, holograms or phase."),
    ("measuring", "export", "Convert a result to another format."),
    ("reconstructing", "reconstruct", "Show the sideband, amplitude and focus of holograms."),
    ("watching", "watch", "Measure the frames that a camera writes to a directory."),
    ("vibration", "vibration", "Compute the spectrum and deflection shape of a series."),
    ("vibration", "modes", "Identify the modes of a series, with damping and shapes."),
    ("inspecting", "inspect", "Find defects and write a report."),
    ("viewing", "view", "Open maps in a viewer."),
    ("info", "info", "Describe a file and how it would be read."),
    ("maps", "denoise", "De-noise a wrapped phase map, or a series of them."),
    ("maps", "unwrap", "Unwrap a de-noised map."),
    ("samples", "demo", "De-noise a simulated defect and save an image."),
    ("samples", "simulate", "Write simulated maps with their truth."),
    ("evaluation", "evaluate", "Score any de-noiser on maps with a known truth."),
    ("evaluation", "reproduce", "Run a paper's experiments."),
    ("evaluation", "benchmark", "Compare error and speed with WFT2F and SCAF."),
    ("training", "train", "Train a network."),
)

app = App(
    name="unspeckle",
    help="Measure deformation and find defects, from speckle interferometry frames or phase maps.",
    help_epilogue=f"Put {_VERBOSE_FLAG} before a command to log each processing step.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
for _module, _name, _summary in _COMMANDS:
    app.command(f"unspeckle.cli.{_module}:{_name}", name=_name, help=_summary)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command.

    A user's mistake or a failure of the system is one line on standard error. Any other exception
    is a bug in unspeckle, and propagates with its traceback.

    Args:
        arguments: The command line without the program's name. Default: `sys.argv`.

    Returns:
        The exit status.
    """
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    if arguments is None:
        atexit.register(gc.freeze)  # skips the final collections over every imported module
    log_level = logging.WARNING
    if tokens[:1] == [_VERBOSE_FLAG]:
        log_level = logging.INFO
        del tokens[0]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy code page has no π
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its failures arrive as exceptions
    try:
        with print_log_records(log_level):
            return int(app(tokens, exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        print_diagnostic("error", f"{' '.join(str(error).splitlines())} See --help.")
        return USAGE_STATUS
    except (UnspeckleError, OSError, MemoryError) as error:
        print_diagnostic("error", _format_error(error))
        return ERROR_STATUS


def _format_error(error: UnspeckleError | OSError | MemoryError) -> str:
    if isinstance(error, MemoryError):
        return "not enough memory for this input; crop it, or close other programs"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)

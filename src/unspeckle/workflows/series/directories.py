"""Batches of unrelated maps, each of which gets its own file in an output directory."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unspeckle import __version__
from unspeckle.core.exceptions import InputError, OutputExistsError, UnspeckleError
from unspeckle.denoising.methods import build_filter, denoise
from unspeckle.io.frames import FrameSource, is_single_file, list_frame_files
from unspeckle.io.output import (
    OutputWriteError,
    check_output,
    check_outputs,
    lock_output,
    translate_write_errors,
)
from unspeckle.io.reading import read_map
from unspeckle.io.results import is_result_file, save_result
from unspeckle.io.writing import write_phase
from unspeckle.workflows.measurement import measure_files
from unspeckle.workflows.series.identity import (
    compute_digest,
    compute_file_digest,
    load_absolute_settings,
)
from unspeckle.workflows.series.runs import (
    READ_STAGE,
    ProgressCallback,
    RunOptions,
    Scheduler,
    TaskRecord,
    collect_missing,
    get_work_directory,
    guard_files,
    open_run,
)
from unspeckle.workflows.settings import Settings, load_settings

_DENOISED_SUFFIX = "_denoised.tif"
_RESULT_SUFFIX = ".nc"


def denoise_directory(
    source: FrameSource,
    output_directory: Path,
    *,
    mask: Path | None = None,
    period: float | None = None,
    variable: str | None = None,
    method: str = "default",
    scheduler: Scheduler = None,
    overwrite: bool = False,
    report: ProgressCallback | None = None,
    **options: Any,
) -> dict[int, str]:
    """De-noise unrelated maps into NAME_denoised.tif files. A run that was stopped resumes.

    Args:
        source: A directory, a pattern or a list of files.
        output_directory: Created if it does not exist. It may be the directory of the inputs.
        mask: A mask file for all maps.
        period: As for `read_phase`. By default each map has its own.
        variable: As for `read_phase`.
        method: As for `denoise`.
        scheduler: As for `denoise_series`.
        overwrite: As for `denoise_series`.
        report: As for `denoise_series`.
        **options: As for `denoise`.

    Returns:
        The reason for each file that has no result, by its index in natural order.
    """
    model = Path(options["model"]).absolute() if options.get("model") else None
    if model:
        options["model"] = model
    build_filter(method, **options)
    mask = mask and mask.absolute()
    convert = partial(_denoise_file, mask, period, variable, options | {"method": method})
    files = _list_inputs(source, mask, output_directory, _DENOISED_SUFFIX, lambda path: True)
    run_options = RunOptions(scheduler, overwrite, report)
    return _convert_files(
        convert, files, output_directory, _DENOISED_SUFFIX, [mask, model], run_options
    )


def measure_directory(
    source: FrameSource,
    output_directory: Path,
    *,
    setup: Settings | Path | None = None,
    mask: Path | None = None,
    period: float | None = None,
    variable: str | None = None,
    scheduler: Scheduler = None,
    overwrite: bool = False,
    report: ProgressCallback | None = None,
    **settings: Any,
) -> dict[int, str]:
    """Measure unrelated phase maps into NAME.nc files. A run that was stopped resumes.

    Args:
        source: A directory, a pattern or a list of files.
        output_directory: Created if it does not exist. It may be the directory of the inputs.
        setup: As for `measure`.
        mask: A mask file for all maps.
        period: As for `read_phase`. By default each map has its own.
        variable: As for `read_phase`.
        scheduler: As for `denoise_series`.
        overwrite: As for `denoise_series`.
        report: As for `denoise_series`.
        **settings: As for `measure`.

    Returns:
        The reason for each file that has no result, by its index in natural order.
    """
    loaded_settings = load_absolute_settings(setup, settings)
    loaded_settings = load_settings(loaded_settings, input=loaded_settings.input or "phase")
    mask = mask and mask.absolute()
    convert = partial(_measure_file, mask, period, variable, loaded_settings)
    files = _list_inputs(source, mask, output_directory, _RESULT_SUFFIX, is_result_file)
    run_options = RunOptions(scheduler, overwrite, report)
    shared_inputs = [mask, loaded_settings.model, loaded_settings.aberration_mask]
    return _convert_files(
        convert, files, output_directory, _RESULT_SUFFIX, shared_inputs, run_options
    )


def _denoise_file(
    mask: Path | None,
    period: float | None,
    variable: str | None,
    options: Mapping[str, Any],
    file: Path,
    output: Path,
) -> None:
    reading = read_map(file, mask=mask, period=period, variable=variable)
    phase = denoise(reading.data, **options)
    write_phase(output, phase, pixel_size=reading.metadata.pixel_size, overwrite=True)


def _measure_file(
    mask: Path | None,
    period: float | None,
    variable: str | None,
    settings: Settings,
    file: Path,
    output: Path,
) -> None:
    result = measure_files(file, setup=settings, mask=mask, period=period, variable=variable)
    save_result(output, result, overwrite=True)


def _list_inputs(
    source: FrameSource,
    mask: Path | None,
    output_directory: Path,
    suffix: str,
    is_output: Callable[[Path], bool],
) -> list[Path]:
    """List the files of `source`, less the outputs of an earlier run into the same directory.

    A file that `source` names explicitly is always an input.
    """
    parts = [source] if isinstance(source, str | os.PathLike) else list(source)
    explicit_files = {Path(part).absolute() for part in parts if is_single_file(part)}
    files = [file.absolute() for file in list_frame_files(parts, mask)]
    output_names = {
        name + suffix
        for file in files
        for name in (file.stem, file.name)
        if name + suffix != file.name
    }
    return [
        file
        for file in files
        if file in explicit_files
        or file.name not in output_names
        or file.parent.resolve() != output_directory.resolve()
        or not is_output(file)
    ]


def _name_outputs(files: Sequence[Path], output_directory: Path, suffix: str) -> list[Path]:
    stem_counts = Counter(file.stem.lower() for file in files)
    names = [file.stem if stem_counts[file.stem.lower()] == 1 else file.name for file in files]
    if len(set(names)) < len(names):
        raise InputError(
            "files in different directories have the same name; process one directory at a time"
        )
    return [output_directory / (name + suffix) for name in names]


def _convert_files(
    convert: partial[None],
    files: Sequence[Path],
    output_directory: Path,
    suffix: str,
    shared_inputs: Sequence[Path | None],
    options: RunOptions,
) -> dict[int, str]:
    """Call `convert(file, output)` for each file. Its bound arguments identify the run."""
    output_directory = output_directory.resolve()
    outputs = _name_outputs(files, output_directory, suffix)
    if not output_directory.is_dir():
        check_output(output_directory, overwrite=False)
        with translate_write_errors(output_directory):
            output_directory.mkdir(exist_ok=True)
    run_path = output_directory / "unspeckle"
    inputs = [*files, *filter(None, shared_inputs)]
    identity = compute_digest(__version__, suffix, convert.args, compute_file_digest(*inputs))
    with lock_output(run_path):
        is_resumed = get_work_directory(run_path).exists()
        check_outputs(outputs, overwrite=options.overwrite or is_resumed, inputs=inputs)
        with open_run(run_path, identity, options) as run:
            task = partial(_convert_file, convert, run.results_directory, options.overwrite)
            with guard_files(*shared_inputs):
                records = run.execute_stage(
                    READ_STAGE,
                    task,
                    len(files),
                    lambda index: (index, files[index], outputs[index]),
                )
    return collect_missing(records)


def _convert_file(
    convert: Callable[[Path, Path], None],
    staging_directory: Path,
    overwrite: bool,
    index: int,
    file: Path,
    output: Path,
) -> TaskRecord:
    """Convert into a staged file first, so that a resumed run can tell its own output."""
    staged_path = staging_directory / f"{index}{output.suffix}"
    marker_path = staged_path.with_suffix(".staged")
    try:
        if not marker_path.exists():
            convert(file, staged_path)
            marker_path.touch()
    except OutputWriteError as error:
        raise OutputWriteError(str(error).replace(str(staged_path), str(output))) from error
    except OutputExistsError:
        raise
    except UnspeckleError as error:
        reason = str(error) if file.name in str(error) else f"{file}: {error}"
        if output.exists():
            reason += f"; {output.name} is not from this run"
        return TaskRecord({index: reason})
    if staged_path.exists():
        check_output(output, overwrite=overwrite)
        staged_path.replace(output)
    return TaskRecord()

"""The command that trains a network."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from unspeckle.cli.options import Mask, Overwrite, Period, Variable
from unspeckle.cli.terminal import print_line
from unspeckle.core.exceptions import InputError
from unspeckle.core.extras import require_extra
from unspeckle.io.output import check_output
from unspeckle.training.recipe import load_recipe


def train(
    recipe: str = "default",
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("model.onnx"),
    like: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    mask: Mask = None,
    period: Period = None,
    variable: Variable = None,
    minutes: float | None = None,
    seed: int | None = None,
    start: Path | None = None,
    device: str = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Train a network on simulated data. Run it again to resume after a stop.

    Args:
        recipe: The name of a shipped recipe, or a TOML file.
        output: The .onnx file to write. The checkpoint is beside it until the run ends.
        like: Raw phase maps from your instrument: files, a directory or a stack. Their speckle is
            measured, and the shipped network is tuned on simulations of it.
        mask: For the maps of --like: a file that is white where they are valid.
        period: For the maps of --like: the values in one fringe.
        variable: For the maps of --like: the array to take from a file of several.
        minutes: A time budget, to which the schedule shrinks. Default: all the recipe's steps.
        seed: Overrides the recipe's.
        start: A model of the same network, whose weights override the recipe's start.
        device: cpu or cuda.
        overwrite: Replace the output if it exists.
    """
    settings = load_recipe(recipe)
    with require_extra("train", "training"):
        from unspeckle.training import speckle_statistics, trainer
    if seed is not None:
        settings = replace(settings, seed=seed)
    if like:
        check_output(output, overwrite=overwrite, inputs=[start])
        speckles = []
        for name, speckle in speckle_statistics.measure_files(
            like, mask=mask, period=period, variable=variable
        ):
            print_line(f"{name}: {speckle}")
            speckles.append(speckle)
        settings = settings.adapt_to_speckle(speckles)
    elif mask or period or variable:
        raise InputError("--mask, --period and --variable describe the maps of --like")
    if (checkpoint_path := trainer.get_checkpoint_path(output)).exists():
        print_line(f"resuming from {checkpoint_path}")
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    progress = Progress(*columns, console=Console(stderr=True), refresh_per_second=1)
    task = progress.add_task("Training", total=1)

    def report_progress(fraction: float, loss: float) -> None:
        progress.start()  # not before the first step, so that a refusal stays one line
        progress.update(task, completed=fraction, description=f"Training, loss {loss:.3f}")

    try:
        trainer.train(
            settings,
            output,
            minutes=minutes,
            start=start,
            device=device,
            overwrite=overwrite,
            report=report_progress,
        )
    finally:
        if progress.live.is_started:
            progress.stop()
    print_line(f"wrote {output}")

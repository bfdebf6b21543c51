"""The commands that score de-noisers."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter
from rich.console import Console
from rich.progress import Progress, track

from unspeckle.cli.options import Overwrite, Period
from unspeckle.cli.samples import Count, Seed
from unspeckle.cli.terminal import print_line
from unspeckle.denoising.methods import METHODS
from unspeckle.evaluation.benchmark import SUITES, run_benchmark
from unspeckle.evaluation.samples import compare_methods, list_samples
from unspeckle.io.tables import format_markdown_table
from unspeckle.simulation.kinds import KINDS

_track_scoring = partial(track, description="Scoring", console=Console(stderr=True), transient=True)


def benchmark(
    *suites: Annotated[str, Parameter(help=f"Any of {', '.join(SUITES)}. Default: all.")],
    scenes: Count = 6,
    size: int = 512,
    timed_size: int = 1024,
    seed: Seed = 0,
    direct: bool = False,
    model: Path | None = None,
) -> None:
    """Compare error and speed with WFT2F and SCAF, on simulated scenes. Takes several minutes.

    Args:
        scenes: The number of scenes in each suite.
        size: Their side in pixels.
        timed_size: The side of the timed map, in pixels.
        direct: Also time WFT2F with a window at every pixel, as published.
        model: A network from `unspeckle train`, instead of the shipped one.
    """
    errors, seconds = run_benchmark(
        suites or SUITES,
        scene_count=scenes,
        size=size,
        timed_size=timed_size,
        seed=seed,
        time_direct_wft=direct,
        model=model,
        track_progress=_track_scoring,
    )
    error_rows = [
        {"suite": suite} | {method: f"{error:.4f}" for method, error in suite_errors.items()}
        for suite, suite_errors in errors.items()
    ]
    time_rows = [
        {
            "method": method,
            "ms": f"{1000 * run_time:.0f}",
            "times the default's": f"{run_time / seconds['default']:.1f}",
        }
        for method, run_time in seconds.items()
    ]
    print(f"RMS error in radians, mean of {scenes} scenes of {size} x {size}\n")
    print(format_markdown_table(error_rows))
    print(f"\nTime for one map of {timed_size} x {timed_size}\n")
    print(format_markdown_table(time_rows))


def evaluate(
    *methods: Annotated[
        str, Parameter(help=f"Any of {', '.join(METHODS)}, or module:function. Default: default.")
    ],
    pairs: Path | None = None,
    noisy: Path | None = None,
    truth: Path | None = None,
    period: Period = None,
    kind: Annotated[str | None, Parameter(help=f"The kind of scene: {', '.join(KINDS)}.")] = None,
    scenes: Count | None = None,
    size: int | None = None,
    seed: Seed | None = None,
    model: Path | None = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score de-noisers on simulated scenes, or on your own noisy and true maps.

    A function gets a float32 map of wrapped radians, with NaN for no data, and returns radians.
    Its module may be in the working directory.

    Args:
        pairs: A directory of NAME_noisy and NAME_truth files, with optional NAME_scored masks.
        noisy: One noisy map, instead of a directory.
        truth: Its noise-free phase, wrapped or not.
        scenes: The number of scenes to simulate without files. Default: 6, of kind holography.
        size: Their side in pixels. Default: 512.
        model: A network from `unspeckle train`, for one named method.
        output: A .csv file for the scores on each map.
    """
    if any(":" in method for method in methods):
        sys.path.append(str(Path.cwd()))
    samples = list_samples(
        pairs=pairs,
        noisy=noisy,
        truth=truth,
        period=period,
        kind=kind,
        scenes=scenes,
        size=size,
        seed=seed,
    )
    options: dict[str, Any] = {"model": model} if model else {}
    mean_scores = compare_methods(
        methods or ("default",),
        samples,
        output=output,
        overwrite=overwrite,
        track_progress=_track_scoring,
        **options,
    )
    rows = [
        {"": metric} | {method: scores[metric] for method, scores in mean_scores.items()}
        for metric in next(iter(mean_scores.values()))
    ]
    print(f"Mean of {len(samples)} maps. Errors are radians; PSNR and SNR are dB.\n")
    print(format_markdown_table(rows))
    if output:
        print_line(f"wrote {output}")


def reproduce(
    paper: Literal["sdcnn", "dncnn"],
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    real: list[Path] | None = None,
    quick: bool = False,
    without_bm3d: Annotated[bool, Parameter(name="--without-bm3d")] = False,
    device: str = "cpu",
) -> None:
    """Run a paper's experiments, and write its tables and figures. Run it again to resume.

    It trains small networks, so it requires the extra `train`. It takes about one core-hour.

    Args:
        paper: sdcnn for shearography, or dncnn for holography.
        output: The output directory. Default: reproduce-PAPER.
        real: A measured wrapped map for the experiments that need one. Repeat it for several.
        quick: Use very small maps and one training step, to check that everything runs.
        without_bm3d: Omit BM3D, whose licence allows only non-commercial use.
        device: cpu or cuda, for training.
    """
    from unspeckle.visualization.experiments import reproduce_paper

    report_path = reproduce_paper(
        paper,
        output,
        Progress(console=Console(stderr=True), refresh_per_second=1),
        real_paths=real or (),
        quick=quick,
        include_bm3d=not without_bm3d,
        device=device,
    )
    print_line(f"wrote {report_path}")

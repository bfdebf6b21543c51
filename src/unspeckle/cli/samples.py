"""The commands that generate simulated maps."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from unspeckle.cli.options import Overwrite
from unspeckle.cli.terminal import print_line
from unspeckle.evaluation.samples import write_samples
from unspeckle.simulation.kinds import KINDS

Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Seed = Annotated[
    int, Parameter(validator=validators.Number(gte=0), help="The same seed gives the same maps.")
]


def demo(
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Simulate a shearogram with two defects, de-noise it, and save a before/after image.

    Args:
        output: A .png file. Default: unspeckle_demo.png, with a number if that exists.
    """
    from unspeckle.visualization.demo import run_demo

    result = run_demo(output, seed=seed, overwrite=overwrite)
    print(f"RMS error as measured: {result.raw_error:.3f} rad")
    print(f"after WFT2F:           {result.wft_error:.3f} rad")
    print(f"after unspeckle:       {result.network_error:.3f} rad, in {result.seconds:.2f} s")
    print_line(f"wrote {result.path}")


def simulate(
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("samples"),
    count: Count = 4,
    kind: Annotated[str, Parameter(help=f"One of {', '.join(KINDS)}.")] = "mixed",
    rows: int = 512,
    columns: int = 512,
    seed: Seed = 0,
    suffix: str = ".tif",
    overwrite: Overwrite = False,
) -> None:
    """Write simulated noisy maps with their noise-free phase.

    Each sample is NNN_noisy (wrapped radians), NNN_truth (unwrapped radians) and NNN_scored (white
    where the truth is observable).

    Args:
        output: The output directory.
        count: The number of samples.
        rows: Their height in pixels.
        columns: Their width in pixels.
        suffix: .tif or .npy.
    """
    write_samples(
        output,
        count=count,
        kind=kind,
        shape=(rows, columns),
        seed=seed,
        suffix=suffix,
        overwrite=overwrite,
    )
    print_line(f"wrote {count} samples to {output}")

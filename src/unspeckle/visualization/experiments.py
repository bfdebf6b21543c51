"""The report of a paper's experiments: Markdown, with a CSV or PNG file for each section."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rich.progress import Progress

from unspeckle.evaluation.papers import dncnn, sdcnn
from unspeckle.evaluation.papers.study import (
    LABELS,
    Histograms,
    LineCharts,
    MapGrid,
    Section,
    Study,
    Table,
)
from unspeckle.io.output import write_atomically
from unspeckle.io.reading import read_phase
from unspeckle.io.tables import format_markdown_table, write_csv
from unspeckle.visualization.charts import plot_histograms, plot_line_charts
from unspeckle.visualization.plots import plot_map_grid

_EXPERIMENTS = {"sdcnn": sdcnn.run_experiments, "dncnn": dncnn.run_experiments}


def reproduce_paper(
    paper: Literal["sdcnn", "dncnn"],
    output_directory: Path | None,
    progress: Progress,
    *,
    real_paths: Sequence[Path] = (),
    quick: bool = False,
    include_bm3d: bool = True,
    device: str = "cpu",
) -> Path:
    """Run or resume a paper's experiments, and write their report.

    Args:
        paper: The network that the paper proposes.
        output_directory: New, empty, or from an earlier run. Default: reproduce-PAPER.
        progress: Displays the experiment that is running.
        real_paths: Measured wrapped maps, for the experiments that need them.
        quick: Use very small maps and one training step.
        include_bm3d: Compare with BM3D, which requires the extra `bm3d`.
        device: "cpu" or "cuda", for training.

    Returns:
        The path of report.md.
    """
    study = Study(
        paper,
        output_directory or Path(f"reproduce-{paper}{'-quick' if quick else ''}"),
        progress,
        quick=quick,
        include_bm3d=include_bm3d,
        real_maps=[read_phase(path) for path in real_paths],
        device=device,
    )
    with study.open_directory(), progress:
        _EXPERIMENTS[paper](study)
        return _write_report(study)


def _write_report(study: Study) -> Path:
    paragraphs = [f"# {LABELS[study.paper]}"]
    if study.quick:
        paragraphs.append("Quick mode: these figures show only that everything runs.")
    if not study.include_bm3d:
        paragraphs.append("BM3D was omitted.")
    if not study.real_maps:
        paragraphs.append("No measured map was given with `--real`, so that experiment is omitted.")
    paragraphs += [_write_section(section, study.directory) for section in study.sections]
    path = study.directory / "report.md"
    with write_atomically(path, overwrite=True) as partial_path:
        partial_path.write_text("\n\n".join(paragraphs) + "\n", "utf-8")
    return path


def _write_section(section: Section, directory: Path) -> str:
    """Write the section's CSV or PNG file, and return its Markdown."""
    match section:
        case Table(name, caption, rows):
            write_csv(directory / f"{name}.csv", list(rows[0]), rows, overwrite=True)
            return f"## {name}\n\n{caption}\n\n{format_markdown_table(rows)}"
        case LineCharts(name, charts, x_label, y_label, log_scale):
            figure = plot_line_charts(charts, x_label, y_label, log_scale=log_scale)
        case Histograms(name, samples, x_label, densities):
            figure = plot_histograms(samples, x_label, densities)
        case MapGrid(name, wrapped, signed):
            figure = plot_map_grid(wrapped, signed)
    with write_atomically(directory / f"{name}.png", overwrite=True) as partial_path:
        figure.savefig(partial_path, dpi=100)
    return f"![{name}]({name}.png)"

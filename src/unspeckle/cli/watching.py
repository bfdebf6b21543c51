"""The command that measures frames while a camera writes them."""

import inspect
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unspeckle.cli.measuring import add_setting_options, describe_quantities
from unspeckle.cli.options import Channel, Mask, Output, Period, Variable
from unspeckle.cli.series import MISSING_STATUS
from unspeckle.cli.terminal import print_diagnostic, print_line
from unspeckle.workflows.settings import load_settings


def watch(
    directory: Path,
    /,
    *,
    output: Output = None,
    view: Annotated[bool, Parameter(show_default=False)] = False,
    setup: Path | None = None,
    mask: Mask = None,
    period: Period = None,
    variable: Variable = None,
    channel: Channel = None,
    timeout: float | None = None,
    **options: str | bool | None,
) -> int:
    """Measure each state that camera software writes to a directory, until Ctrl-C.

    Args:
        directory: Its files are read in natural order, starting with those that it has.
        output: A new directory, to save every state as a .nc file. Without it, the command
            skips to the newest state when it is behind.
        view: Show the live map in the viewer, until its window is closed.
        setup: A TOML file of the settings below. An option replaces the file's value.
        timeout: Stop after this many seconds without a new file.
    """
    from unspeckle.workflows.series.watching import DirectoryStream

    overrides = {name: value for name, value in options.items() if value is not None}
    settings = load_settings(setup, **overrides)
    stream = DirectoryStream(
        directory,
        settings,
        output_directory=output,
        mask=mask,
        period=period,
        variable=variable,
        channel=channel,
        timeout=timeout,
    )
    if view:
        from unspeckle.visualization.viewer.window import run_live_window

        model = settings.model if settings.method == "default" else None
        return MISSING_STATUS if run_live_window(stream, model=model) else 0
    status = 0
    with suppress(KeyboardInterrupt), closing(stream.iterate_states()) as states:
        for result in (state.result for state in states):
            if reason := result.attrs.get("missing_reason"):
                print_diagnostic("warning", f"no result for state {result.state_index}: {reason}")
                status = MISSING_STATUS
            else:
                summary = "; ".join(describe_quantities(result))
                print_line(
                    f"state {result.state_index} ({result.skipped_count} skipped): {summary}"
                )
    return status


watch.__signature__ = add_setting_options(inspect.signature(watch))  # type: ignore[attr-defined]

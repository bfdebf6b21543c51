"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Output = Annotated[Path | None, Parameter(alias="-o")]
Mask = Annotated[
    Path | None,
    Parameter(help="An image that is white where the data is valid, or an ImageJ ROI."),
]
Period = Annotated[
    float | None,
    Parameter(help="The file's values in one fringe, such as 256. Default: read from the jumps."),
]
Variable = Annotated[str | None, Parameter(help="The array to take from a file of several.")]
Channel = Annotated[
    str | None,
    Parameter(
        help="For colour camera frames: red, green or blue. Default: the lit one.",
        converter=lambda _, tokens: tokens[0].value.lower(),
    ),
]
Overwrite = Annotated[
    bool,
    Parameter(help="Replace an existing output. An input is never replaced.", show_default=False),
]

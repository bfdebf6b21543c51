"""The `info` command."""

import numpy as np
from PIL import Image

from tests.io.writers import quantize, write_tiff
from unspeckle.cli.app import main


def test_info_describes_a_phase_stack(fringes, capsys):
    levels = np.stack([quantize(fringes, 4096, np.uint16)] * 3)
    metadata = {"unit": "mm", "finterval": 0.002}
    write_tiff("phase.tif", levels, imagej=True, resolution=(4, 4), metadata=metadata)
    assert main(["info", "phase.tif"]) == 0
    output = capsys.readouterr().out
    for text in ("TIFF", "3, of 120 rows", "one fringe = 409", "0.00025 m", "500 Hz"):
        assert text in output


def test_info_describes_a_colour_hologram(capsys):
    y, x = np.indices((120, 160))
    hologram = 100 + 50 * np.cos(1.5 * y + x)
    Image.fromarray((hologram[..., None] * [1, 0.2, 0]).astype(np.uint8)).save("hologram.png")
    assert main(["info", "hologram.png"]) == 0
    output = capsys.readouterr().out
    for text in ("channel: red", "as phase: refused", "-0.239, -0.159"):
        assert text in output

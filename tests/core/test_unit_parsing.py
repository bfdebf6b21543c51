"""Text with a unit to SI numbers."""

import math
import subprocess
import sys

import pytest

from unspeckle import InputError
from unspeckle.core.units import COMMON_FACTORS, parse_frequency, parse_length, parse_quantity

FACTORS = {
    "length": {"m": 1, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "µm": 1e-6, "μm": 1e-6, "nm": 1e-9},
    "angle": {"rad": 1, "deg": math.pi / 180, "°": math.pi / 180},
    "frequency": {"hz": 1, "fps": 1, "kHz": 1e3, "MHz": 1e6},
    "area": {"mm2": 1e-6, "cm^2": 1e-4, "m²": 1},
}


@pytest.mark.parametrize("dimension", FACTORS)
def test_units_are_parsed_in_any_case_with_or_without_a_space(dimension):
    for unit, factor in FACTORS[dimension].items():
        for spelling in (unit, unit.lower(), unit.upper(), unit.title()):
            for text in (f"2.5e1{spelling}", f" 25 {spelling} "):
                assert parse_quantity(text, dimension) == pytest.approx(25 * factor), text


def test_the_common_factors_equal_those_of_pint():
    for dimension, factors in COMMON_FACTORS.items():
        for unit, factor in factors.items():
            assert parse_quantity(f"1 {unit.upper()}", dimension) == factor


def test_the_exact_si_spelling_has_priority():
    assert parse_frequency("100 mHz") == pytest.approx(0.1)


def test_one_unit_applies_to_a_list():
    assert parse_length("3, -4 5 mm", "shear") == pytest.approx([3e-3, -4e-3, 5e-3])
    assert parse_length(["1 in", 0.002], "shear") == pytest.approx([0.0254, 0.002])
    assert parse_quantity("3,4e-1", "number") == [3, 0.4]


@pytest.mark.parametrize("text", ["3 deg", "3 nn", "3,4 mm", "3..4 mm", "3 mm2", "wide", "3 nan"])
def test_an_invalid_length_is_refused(text):
    with pytest.raises(InputError):
        parse_length(text, "shear")


@pytest.mark.parametrize("value", ["-3 Hz", "1, 2 Hz", 0, math.inf, "fast"])
def test_an_invalid_frequency_is_refused(value):
    with pytest.raises(InputError, match="frequency"):
        parse_frequency(value)


def test_pint_is_not_imported_for_bare_numbers_or_common_units():
    script = (
        "import sys; from unspeckle.core.units import parse_length; "
        "parse_length(['532e-9', '3 mm'], 'wavelength'); assert 'pint' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

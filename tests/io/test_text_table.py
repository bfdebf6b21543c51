"""Maps as CSV and text."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.io.writers import quantize, read_metadata
from unspeckle import AmbiguousInputError, read_frames, read_phase
from unspeckle.core.phase import wrap_phase

CLEAN = "0.5,-1.25,3e-1,2\n1.125,,-0.75,NaN\n-3,0.25,1,0\n"
EXPECTED = np.array([[0.5, -1.25, 0.3, 2], [1.125, np.nan, -0.75, np.nan], [-3, 0.25, 1, 0]])


def read_table(text, encoding="utf-8"):
    Path("map.csv").write_bytes(text.encode(encoding))
    return read_frames("map.csv")[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("\n", ";\r\n"), "ascii"),
        (CLEAN.replace(",", "\t").replace("-1", "\N{MINUS SIGN}1"), "utf-16"),
        (CLEAN.replace(",,", ",nan,").replace(",", "   ").replace(".", ","), "ascii"),
        (CLEAN.replace(",", ", ").replace("NaN", "#N/A"), "ascii"),
        ("Plate 3 µm, 12 May 2020\n\na,b,c,d\n" + CLEAN.replace("\n", "\n\n") + "End", "cp1252"),
        ("Plate 3,,,\n,,,\n" + CLEAN + ",,,\nEnd,,,", "ascii"),
        ('"0,5","-1,25","0,3",2\n"1,125",,"-0,75",\n-3,"0,25",1,0', "ascii"),
        (",0,1,2,3\n" + "".join(f"{n},{row}\n" for n, row in enumerate(CLEAN.split())), "ascii"),
        ("".join(f"row {n},{row}\n" for n, row in enumerate(CLEAN.split())), "ascii"),
        ("3,4\n" + CLEAN, "ascii"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, encoding):
    np.testing.assert_array_equal(read_table(text, encoding), EXPECTED)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("padding", [((2, 0), (0, 0)), ((0, 0), (2, 0)), (0, 2), (1, 1)])
@pytest.mark.parametrize("has_labels", [False, True])
def test_empty_rows_and_columns_keep_their_position(delimiter, padding, has_labels, caplog):
    expected = np.pad(np.insert(EXPECTED, 1, np.nan, axis=0), padding, constant_values=np.nan)
    text = pandas.DataFrame(expected).to_csv(sep=delimiter, header=has_labels, index=has_labels)
    np.testing.assert_array_equal(read_table(text), expected)
    assert has_labels or "read as rows without data" in caplog.text


@given(
    seed=st.integers(0, 999),
    noise=st.sampled_from([0.01, 0.1, 1]),
    step=st.sampled_from([1e-4, 0.05, 1, -2.5]),
    header=st.booleans(),
    index=st.booleans(),
    corner=st.sampled_from([None, "y/x", "0"]),
)
def test_coordinate_labels_are_not_data(tmp_path_factory, seed, noise, step, header, index, corner):
    rng = np.random.default_rng(seed)
    y, x = np.indices(rng.integers(14, 30, 2))
    phase = wrap_phase(1 + np.sin(x / 9) + y / 7 + rng.normal(0, noise, x.shape)).round(4)
    table = pandas.DataFrame(phase, step * (y[:, 0] + 5), step * (x[0] - 3))
    path = tmp_path_factory.mktemp("table") / "map.csv"
    table.to_csv(path, header=header, index=index, index_label=corner)
    np.testing.assert_allclose(read_frames(path)[0], phase)


@given(
    slopes=st.tuples(st.floats(-1, 1), st.floats(-1, 1)),
    curvature=st.sampled_from([0, 0.002]),
    offset=st.floats(-3, 3),
    is_quantized=st.booleans(),
)
def test_a_smooth_map_has_no_labels(tmp_path_factory, slopes, curvature, offset, is_quantized):
    y, x = np.indices((14, 17))
    phase = wrap_phase(offset + slopes[0] * y + slopes[1] * x + curvature * y * x**2)
    values = quantize(phase, 256) if is_quantized else phase
    path = tmp_path_factory.mktemp("table") / "map.csv"
    np.savetxt(path, values, "%.5f", ",")
    np.testing.assert_allclose(read_frames(path)[0], values, atol=1e-5)


def test_units_in_the_corner_and_the_title_are_read():
    values = np.random.default_rng(0).normal(0, 0.5, (14, 15))
    table = pandas.DataFrame(values, 0.2 * np.arange(14), 0.1 * np.arange(15))
    read_table("Displacement [nm]\n" + table.to_csv(index_label="y/x (mm)"))
    assert read_metadata("map.csv").pixel_size == pytest.approx((2e-4, 1e-4))
    with pytest.raises(ValueError, match="is in nm"):
        read_phase("map.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,5\n7,8,9\n1,2,3", "line 2: 2 values"),
        ("1,2,3\n4,five,6\n7,8,9", "line 2: 'five'"),
        ("1,two,3,4\n5,6,7,8\n1,2,3,5", "line 1: 'two'"),
        ("1,5,3\nerror,error,error\n7,2,9", "line 2: 'error'"),
        ("512;1.024\n2.048;300", "thousands"),
        ("x,y,phase\n" + "3,4,0.5\n" * 50, "list of x, y and value"),
        ("just words", "no table"),
        ("", "is empty"),
    ],
)
def test_a_malformed_table_is_refused_with_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        read_table(text)


def test_several_empty_rows_below_a_title_are_ambiguous():
    with pytest.raises(AmbiguousInputError, match="spacing or rows without data"):
        read_table("Plate 3,,,\n,,,\n,,,\n" + CLEAN)

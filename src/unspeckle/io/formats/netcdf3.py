"""netCDF-3, in its classic and 64-bit offset variants."""

from contextlib import ExitStack
from dataclasses import replace

from unspeckle.io.arrays import (
    NUMERIC_KINDS,
    StoredArray,
    VariableSummary,
    build_array_decoder,
    build_coordinate,
    choose_variable,
)
from unspeckle.io.labelled import Coordinate
from unspeckle.io.registry import Format, Reader, match_signature
from unspeckle.io.stack import Decoder, ReadRequest


def _open_netcdf3(request: ReadRequest) -> Decoder:
    import xarray

    with ExitStack() as cleanup:
        dataset = xarray.open_dataset(request.path, engine="scipy", decode_cf=False, cache=False)
        cleanup.enter_context(dataset)
        variables = {
            str(name): VariableSummary(variable.shape, variable.attrs.get("dtype") == "bool")
            for name, variable in dataset.variables.items()
            if variable.dtype.kind in NUMERIC_KINDS
        }
        name = choose_variable(variables, request)
        variable = dataset.variables[name]

        def read_coordinate(dimension: str) -> Coordinate | None:
            if dimension not in dataset.coords:
                return None
            return build_coordinate(dataset[dimension].to_numpy(), dataset[dimension].attrs)

        array = StoredArray(
            variable.shape,
            lambda index: variable[index].to_numpy(),
            name,
            variable.attrs,
            [str(dimension) for dimension in variable.dims],
            read_coordinate,
        )
        return replace(build_array_decoder(array), close=cleanup.pop_all().close)


FORMAT = Format(
    "netCDF-3",
    Reader(match_signature(b"CDF\1", b"CDF\2"), _open_netcdf3, (".nc",), has_variables=True),
)

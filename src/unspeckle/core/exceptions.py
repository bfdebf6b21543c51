"""The exceptions that report a user's mistake. Any other exception is a bug in unspeckle."""


class UnspeckleError(Exception):
    """The base class. The command prints these as one line, without a traceback."""


class InputError(UnspeckleError, ValueError):
    """An argument, a setting or the content of a file has a value that cannot be processed."""


class InputTypeError(UnspeckleError, TypeError):
    """An argument has the wrong type, or is not a parameter of the function."""


class AmbiguousInputError(InputError):
    """The input has more than one plausible interpretation; the message names the option."""


class MissingDependencyError(InputError):
    """The request needs an optional library or a device that is not available."""


class NotInspectableError(InputError):
    """The map has no indication, but does not show that the part is sound."""


class FileError(UnspeckleError, OSError):
    """A path cannot be read or written."""


class PathNotFoundError(FileError, FileNotFoundError):
    """An input file, or the directory of an output, does not exist."""


class OutputExistsError(FileError, FileExistsError):
    """An output path exists and may not be replaced."""

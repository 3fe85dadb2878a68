"""Errors, grouped by what the caller can do about them.

Every message is one line that names the cause and, where there is one, the remedy.
"""


class EdgecdlError(Exception):
    """Base of every error that edgecdl raises on purpose."""


class InputError(EdgecdlError):
    """A path, name or setting is wrong: correct it and try again."""


class ImageError(InputError):
    """One image cannot be read: skip it and go on."""


class FormatError(EdgecdlError):
    """A stored file is damaged, foreign or too new: get another copy, or upgrade."""


class BackendError(EdgecdlError):
    """A backend cannot run the model here: mend the machine, or choose another backend."""


class StorageError(EdgecdlError):
    """A database is damaged, or its disk is full or failing: free space, or check the disk."""


class ExchangeError(EdgecdlError):
    """The exchange cannot be reached, read or written: mend it, or try again later."""


class DeliveryError(EdgecdlError):
    """A webhook, a broker or a command did not take a message: mend it, or try again later."""


class BusyError(EdgecdlError):
    """Another process is writing: wait for it."""


class NumericalError(EdgecdlError):
    """Training or export gave numbers that cannot be trusted; nothing was kept."""


class OutOfMemoryError(EdgecdlError):
    """A round needs more memory than there is: free some, or make its batches smaller."""


class MissingExtraError(EdgecdlError):
    """A package is not installed: run the command in the message."""

    def __init__(self, package: str, extras: str) -> None:
        super().__init__(
            f"{package} is not installed; in edgecdl's source folder, run: "
            f"pip install '.[{extras}]'"
        )


def first_line(error: BaseException) -> str:
    """Shorten another library's error so that it fits in one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

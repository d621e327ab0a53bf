"""Errors that are the input's fault. Each message is whole, and is shown without a traceback."""


class InputError(ValueError):
    """Weights, a config or data that cannot be used."""


class DownloadError(InputError):
    """Weights or data could not be downloaded."""

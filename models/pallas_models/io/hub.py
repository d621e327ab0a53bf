"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import os
import pathlib
import re
import textwrap
import time
from collections.abc import Sequence

from pallas_models.io.errors import DownloadError, InputError

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
HOW_TO_GO_ON = "pass --weights=FOLDER, or --weights=random, which needs no network"
BUSY = (429, 500, 502, 503, 504)
RETRY_SECONDS = (1, 2, 4)


def folder(name: str, patterns: Sequence[str], otherwise: str = HOW_TO_GO_ON) -> pathlib.Path:
    """Returns the folder `name`, or else a folder with that hub model's matching files.

    The network is used only if some pattern matches nothing in the cache. If the download fails,
    the message ends with the advice in `otherwise`.
    """
    path = pathlib.Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise InputError(f"{name} is a file; name the model's folder")
    if not HUB_NAME.fullmatch(name):
        raise InputError(f"{name} is neither a folder nor a hub name such as owner/model")
    from huggingface_hub import errors, snapshot_download  # Slow to import.

    try:
        cached = pathlib.Path(
            snapshot_download(name, allow_patterns=list(patterns), local_files_only=True)
        )
        if all(any(cached.glob(pattern)) for pattern in patterns):
            return cached
    except errors.HFValidationError as error:
        raise InputError(f"{name} is neither a folder nor a hub name: {error}") from None
    except OSError:
        pass
    try:
        return _download(name, patterns)
    except Exception as error:  # The types of error depend on the hub's HTTP client.
        raise DownloadError(
            f"{name} is no folder here, and downloading it failed ({_cause(error)}); {otherwise}"
        ) from None


def _download(name: str, patterns: Sequence[str]) -> pathlib.Path:
    """Retries while the hub is busy, which `snapshot_download` does for only some requests."""
    from huggingface_hub import constants, snapshot_download, utils

    for seconds in RETRY_SECONDS:
        try:
            return pathlib.Path(snapshot_download(name, allow_patterns=list(patterns)))
        except Exception as error:
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if getattr(response, "status_code", None) not in BUSY:
                raise
        time.sleep(seconds)
        # This returns once the hub answers again, and waits for as long as its headers ask.
        listing = f"{constants.ENDPOINT}/api/models/{name}"
        utils.http_backoff("GET", listing, headers=utils.build_hf_headers(), timeout=30)
    return pathlib.Path(snapshot_download(name, allow_patterns=list(patterns)))


def _cause(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such model"
    first: BaseException = error.__cause__ or error
    line = (str(first).strip().splitlines() or [type(first).__name__])[0]
    return textwrap.shorten(line, 160).rstrip(".").removesuffix(": None")

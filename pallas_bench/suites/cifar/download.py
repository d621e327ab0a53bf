"""Downloads CIFAR-10 for `--data=download`, and keeps it in the user's cache."""

import hashlib
import http.client
import os
import pathlib
import urllib.request

from pallas_kernels.files import write_atomically
from pallas_models.cifar.data import MAX_ARCHIVE_BYTES
from pallas_models.io.errors import DownloadError

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"


def download() -> pathlib.Path:
    """Returns the path of the binary archive, and downloads it unless a whole copy is cached."""
    cache = pathlib.Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
    path = cache / "pallas_bench" / "cifar-10-binary.tar.gz"
    try:
        if path.is_file() and _digest(path) == SHA256:
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(URL, timeout=30) as response:
            archive = response.read(MAX_ARCHIVE_BYTES)
        if (digest := hashlib.sha256(archive).hexdigest()) != SHA256:
            raise ValueError(f"its SHA-256 is {digest}, not {SHA256}")
        write_atomically(path, archive)
        return path
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadError(
            f"downloading {URL} to {path.parent} failed ({getattr(error, 'reason', error)}); "
            "try again, or pass --data=FILE with a copy of your own"
        ) from None


def _digest(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Copies a run folder to any place that fsspec can write."""

import pathlib
import posixpath
from typing import TYPE_CHECKING

from pallas_bench import suites
from pallas_bench.errors import UsageError
from pallas_bench.results import Run, store

if TYPE_CHECKING:
    import fsspec

PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs"}


def open_destination(url: str) -> tuple["fsspec.AbstractFileSystem", str]:
    """Returns a URL's file system and path. Errors never quote the URL, which may be secret."""
    protocol = url.partition("://")[0] if "://" in url else "file"
    try:
        import fsspec

        return fsspec.core.url_to_fs(url)
    except ImportError:
        packages = f'".[upload]" {PACKAGES.get(protocol, "")}'.strip()
        raise UsageError(f"--upload to {protocol}:// needs: pip install {packages}") from None
    except Exception as error:
        raise UsageError(f"--upload cannot open its destination: {error}") from None


def upload(run: Run, folder: pathlib.Path, url: str) -> None:
    """Copies the run, and replaces `<device>/<suite>.png` so that a page can link to the newest."""
    filesystem, root = open_destination(url)
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    # results.json goes last, so a folder that has it is whole.
    files.sort(key=lambda path: path.name == store.RESULTS)
    copies = [(path, f"{folder.name}/{path.relative_to(folder).as_posix()}") for path in files]
    device = store.file_name(run.device)
    if not any(row.unfinished for row in run.rows):
        stable = {}
        for suite, rows in run.by_suite().items():
            plot = f"{store.file_name(suite)}.png"
            if any(row.time_ms and not row.trial for row in rows) and (folder / plot).exists():
                stable[plot] = plot
                declared = suites.declaration(suite, run.flags)
                if declared and declared.plot_alias:
                    stable.setdefault(f"{declared.plot_alias}.png", plot)
        copies += [(folder / plot, f"{device}/{name}") for name, plot in stable.items()]
    try:
        for path, name in copies:
            target = posixpath.join(root, name)
            # Object stores, which are the asynchronous ones, would take this for a new bucket.
            if not filesystem.async_impl:
                filesystem.makedirs(posixpath.dirname(target), exist_ok=True)
            filesystem.put_file(str(path), target)
    except Exception as error:
        raise UsageError(
            f"the upload failed ({error}). The run is kept in {folder}; "
            "`python -m pallas_bench.report RUN --upload=URL` tries again"
        ) from None

"""Reads CIFAR-10, in its binary or its Python layout, packed or extracted."""

import io
import os
import pathlib
import pickle
import re
import tarfile
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from pallas_models.cifar.network import CLASSES
from pallas_models.io.errors import InputError

SIDE = 32
IMAGE_BYTES = 3 * SIDE * SIDE
BATCH_NAME = re.compile(r"(data_batch_[1-5]|test_batch)(\.bin)?", re.IGNORECASE)
# The official files hold 30 MiB each, and the archives 180 MiB.
MAX_FILE_BYTES, MAX_ARCHIVE_BYTES, MAX_MEMBERS = 2**26, 2**30, 10_000


class Split(NamedTuple):
    images: np.ndarray  # (count, 32, 32, 3) uint8
    labels: np.ndarray  # (count,) int32


class Dataset(NamedTuple):
    train: Split
    test: Split


class File(NamedTuple):
    where: str
    content: bytes


def load(source: str | pathlib.Path) -> Dataset:
    """Loads the data from `source`, which is a folder or a tar archive."""
    path = pathlib.Path(os.path.expanduser(source))
    try:
        files = _in_folder(path) if path.is_dir() else _in_archive(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    suffix = ".bin" if any(name.endswith(".bin") for name in files) else ""
    batches = [f"data_batch_{number}{suffix}" for number in range(1, 6)]
    while len(batches) > 1 and batches[-1] not in files:  # A subset may end early.
        batches.pop()
    test = f"test_batch{suffix}"
    if not files:
        raise InputError(
            f"{path} holds no CIFAR-10 files, such as data_batch_1.bin or data_batch_1"
        )
    if missing := [name for name in (*batches, test) if name not in files]:
        raise InputError(f"{path} has no {missing[0]}")
    read = _from_records if suffix else _from_pickle
    parts = [read(files[name]) for name in batches]
    return Dataset(Split(*map(np.concatenate, zip(*parts, strict=True))), read(files[test]))


def _in_folder(folder: pathlib.Path) -> dict[str, File]:
    """Reads the batches in a folder, or in an archive or extracted folder inside it."""
    files: dict[str, File] = {}
    entries = sorted(folder.iterdir())
    for path in entries:
        if BATCH_NAME.fullmatch(path.name) and path.is_file():
            _add(files, path.name, str(path), path.stat().st_size, path.read_bytes)
    inner = [path for path in entries if path.name.lower().startswith("cifar-10-")]
    if files or not inner:
        return files
    extracted = next(filter(pathlib.Path.is_dir, inner), None)
    return _in_folder(extracted) if extracted else _in_archive(inner[0])


def _in_archive(path: pathlib.Path) -> dict[str, File]:
    """Reads the batches in a tar archive into memory, so that nothing is extracted to disk."""
    if BATCH_NAME.fullmatch(path.name):
        raise InputError(f"{path} is a single batch; name its folder")
    files: dict[str, File] = {}
    reached = ""
    with path.open("rb") as stream:
        try:
            with tarfile.open(fileobj=stream) as archive:
                for count, member in enumerate(archive):
                    if count >= MAX_MEMBERS or member.offset_data + member.size > MAX_ARCHIVE_BYTES:
                        raise InputError(f"{path} is over the limit of 1 GiB or 10,000 members")
                    reached, name = member.name, pathlib.PurePosixPath(member.name).name
                    wanted = member.isfile() and BATCH_NAME.fullmatch(name)
                    if wanted and (content := archive.extractfile(member)):
                        _add(files, name, f"{reached} in {path}", member.size, content.read)
                # gzip's checksum comes after the last member.
                archive.fileobj.read(MAX_FILE_BYTES)
        except InputError:
            raise
        except Exception:  # Each compression has errors of its own.
            problem = f"damaged at {reached}" if reached else "no tar archive"
            raise InputError(f"{path} is truncated, or {problem}") from None
    return files


def _add(
    files: dict[str, File], name: str, where: str, size: int, read: Callable[[], bytes]
) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{where} has {size:,} bytes; the limit is 64 MiB")
    if other := files.get(name.lower()):
        raise InputError(f"{where} and {other.where} have the same name; remove one")
    files[name.lower()] = File(where, read())


def _from_records(file: File) -> Split:
    size, record = len(file.content), 1 + IMAGE_BYTES
    if size % record:
        raise InputError(
            f"{file.where} is truncated: its {size:,} bytes are not whole records of {record:,}"
        )
    records = np.frombuffer(file.content, np.uint8).reshape(-1, record)
    return _split(file, records[:, 1:], records[:, 0])


def _from_pickle(file: File) -> Split:
    try:
        loaded = _ArrayUnpickler(io.BytesIO(file.content), encoding="bytes").load()
        batch = {_text(key): value for key, value in loaded.items()}
        pixels, labels = batch["data"].values, batch["labels"]
        if isinstance(labels, _Array):
            labels = labels.values
        elif not all(isinstance(label, int) for label in labels):
            raise TypeError("its labels are not integers")
        labels = np.asarray(labels)
    except KeyError as error:
        raise InputError(f"{file.where} is no CIFAR-10 batch: it has no {error}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{file.where} is truncated, or no CIFAR-10 batch: {error}") from None
    if pixels.dtype != np.uint8 or labels.ndim != 1 or pixels.shape != (len(labels), IMAGE_BYTES):
        raise InputError(
            f"{file.where} must hold a uint8 row of {IMAGE_BYTES:,} values for each of its "
            f"{labels.size:,} labels, not {pixels.dtype} of shape {pixels.shape}"
        )
    return _split(file, pixels, labels)


def _split(file: File, planes: np.ndarray, labels: np.ndarray) -> Split:
    if not len(labels):
        raise InputError(f"{file.where} holds no images")
    if (bad := np.flatnonzero((labels < 0) | (labels >= CLASSES))).size:
        raise InputError(
            f"record {bad[0] + 1} of {file.where} has label {labels[bad[0]]}; labels are 0 to 9"
        )
    images = planes.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)
    return Split(np.ascontiguousarray(images), labels.astype(np.int32))


def _text(value: str | bytes) -> str:
    """Decodes a Python 2 string, which unpickles as bytes."""
    return value.decode("latin-1") if isinstance(value, bytes) else value


class _IntegerType:
    def __init__(self, code: str | bytes, *_: object) -> None:
        if not re.fullmatch("[iu][1248]", _text(code)):
            raise pickle.UnpicklingError(f"it holds an array of {_text(code)}, not of integers")
        self.dtype = np.dtype(_text(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(_text(state[1]))  # type: ignore[arg-type]


class _Array:
    """Stands in for NumPy's own constructors, which would also build arrays of raw pointers."""

    values: np.ndarray

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, by_columns, data = state
        self.fill(data, kind, shape, "F" if by_columns else "C")

    def fill(
        self, data: bytes, kind: _IntegerType, shape: tuple[int, ...], order: Literal["C", "F"]
    ) -> "_Array":
        self.values = np.frombuffer(data, kind.dtype).reshape(shape, order=order)
        return self


class _ArrayUnpickler(pickle.Unpickler):
    """Loads a pickle that may hold only integer arrays, so that it cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        builders: dict[str, Any] = {
            "numpy.ndarray": None,  # Only ever an argument of `_reconstruct`.
            "numpy.dtype": _IntegerType,
            "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
            "numpy.core.multiarray.scalar": lambda kind, data: np.frombuffer(
                data, kind.dtype
            ).item(),
            "numpy.core.numeric._frombuffer": lambda *parts: _Array().fill(*parts),
            "_codecs.encode": lambda text, _: text.encode("latin-1"),  # Bytes, in protocol 2.
        }
        wanted = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if wanted not in builders:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and may hold only arrays")
        return builders[wanted]

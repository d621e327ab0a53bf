"""Reading CIFAR-10 in each of its forms, and downloading it from a server of the test's own."""

import functools
import hashlib
import http.server
import os
import pickle
import tarfile
import threading

import numpy as np
import pytest

from pallas_bench.suites.cifar import download
from pallas_models.cifar import data as cifar_data
from pallas_models.io.errors import DownloadError, InputError

COUNTS = {"data_batch_1": 3, "data_batch_2": 2, "test_batch": 4}
RNG = np.random.default_rng(0)
BATCHES = {
    name: (RNG.integers(256, size=(count, 3072), dtype=np.uint8), RNG.integers(10, size=count))
    for name, count in COUNTS.items()
}


def as_binary(pixels, labels):
    return np.column_stack([labels, pixels]).astype(np.uint8).tobytes()


def as_python_2(pixels, labels):
    """The official files' opcodes: every string is a byte string, and NumPy has its old name."""

    def string(data):
        return b"T" + len(data).to_bytes(4, "little") + data

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"  # noqa: E501
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    state = b"(K\x01K%cM\x00\x0c\x86%s\x89%stb" % (len(pixels), dtype, string(pixels.tobytes()))
    listed = b"](" + b"".join(b"K%c" % label for label in labels.tolist()) + b"e"
    return b"\x80\x02}(" + string(b"data") + array + state + string(b"labels") + listed + b"u."


def as_pickle(protocol, collect=np.ndarray.tolist):
    return lambda pixels, labels: pickle.dumps(
        {"data": pixels, "labels": collect(labels)}, protocol
    )


def write(parent, encode=as_binary):
    binary = encode is as_binary
    folder = parent / f"cifar-10-batches-{'bin' if binary else 'py'}"
    folder.mkdir()
    for name, batch in BATCHES.items():
        (folder / (name + ".bin" * binary)).write_bytes(encode(*batch))
    return folder


def pack(folder):
    archive = folder.parent / "packed" / "cifar-10-binary.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    return archive


def assert_reads(source):
    train, test = cifar_data.load(str(source))
    for split, names in ((train, ["data_batch_1", "data_batch_2"]), (test, ["test_batch"])):
        pixels, labels = map(np.concatenate, zip(*map(BATCHES.get, names), strict=True))
        assert split.images.shape == (len(labels), 32, 32, 3)
        np.testing.assert_array_equal(split.labels, labels)
        np.testing.assert_array_equal(split.images[:, 5, 7, 2], pixels[:, 2 * 1024 + 5 * 32 + 7])


@pytest.mark.parametrize(
    "encode",
    [as_binary, as_python_2, as_pickle(2), as_pickle(4, list), as_pickle(5, np.asarray)],
)
def test_each_layout_reads_alike_packed_or_not(tmp_path, encode):
    folder = write(tmp_path, encode)
    archive = pack(folder)
    for source in (folder, folder.parent, archive, archive.parent):
        assert_reads(source)


def test_names_in_another_case_and_stray_files(tmp_path):
    folder = write(tmp_path)
    (folder / "test_batch.bin").rename(folder / "TEST_BATCH.BIN")
    (folder / "._data_batch_1.bin").write_bytes(b"from a Mac")
    assert_reads(pack(folder))


@pytest.mark.parametrize("encode", [as_binary, as_python_2])
@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_named(tmp_path, encode, kept):
    folder = write(tmp_path, encode)
    (path,) = folder.glob("data_batch_2*")
    path.write_bytes(path.read_bytes()[:kept])
    for source in (folder, pack(folder)):
        with pytest.raises(InputError, match=r"data_batch_2.* (is truncated|holds no images)"):
            cifar_data.load(str(source))


@pytest.mark.parametrize("kept", [10, 15_000, -4])
def test_a_truncated_archive_is_named(tmp_path, kept):
    archive = pack(write(tmp_path))
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cifar-10-binary\.tar\.gz .*truncated"):
        cifar_data.load(str(archive))


@pytest.mark.parametrize("name", ["data_batch_1.bin", "test_batch.bin"])
def test_a_missing_file_is_named(tmp_path, name):
    (write(tmp_path) / name).unlink()
    with pytest.raises(InputError, match=f"has no {name}"):
        cifar_data.load(str(tmp_path))


def test_other_paths(tmp_path):
    with pytest.raises(InputError, match="holds no CIFAR-10 files"):
        cifar_data.load(str(tmp_path))
    with pytest.raises(InputError, match=r"cannot read .*absent: No such file"):
        cifar_data.load(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="name its folder"):
        cifar_data.load(str(write(tmp_path) / "test_batch.bin"))


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_can_build_nothing_but_arrays(tmp_path):
    folder = write(tmp_path, as_python_2)
    (folder / "test_batch").write_bytes(pickle.dumps({"data": MakesFolder(tmp_path / "made")}))
    with pytest.raises(InputError, match=r"test_batch .* asks for posix\.mkdir"):
        cifar_data.load(str(folder))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"data": np.array([None]), "labels": [0]}, "not of integers"),
        ({"data": np.zeros((1, 3072), np.uint8), "fine_labels": [0]}, "has no 'labels'"),
        ({"data": np.zeros((2, 3072), np.uint8), "labels": [0]}, r"shape \(2, 3072\)"),
        ({"data": np.zeros((2, 3072), np.uint8), "labels": [0, 10]}, "record 2 .* label 10"),
    ],
)
def test_pickles_of_something_else(tmp_path, batch, message):
    (write(tmp_path, as_python_2) / "test_batch").write_bytes(pickle.dumps(batch))
    with pytest.raises(InputError, match=message):
        cifar_data.load(str(tmp_path))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """An archive on a loopback server, which stands in for the official one."""
    archive = pack(write(tmp_path))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        monkeypatch.setattr(download, "URL", url)
        monkeypatch.setattr(download, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield archive
        server.shutdown()


def test_a_download_is_cached_and_a_damaged_copy_replaced(served):
    assert_reads(download.download())
    download.download().write_bytes(b"damaged")
    assert_reads(download.download())
    served.unlink()
    assert_reads(download.download())


def test_a_failed_download_says_why_and_keeps_nothing(served, tmp_path):
    served.write_bytes(b"something else")
    with pytest.raises(DownloadError, match="its SHA-256 is"):
        download.download()
    served.unlink()
    with pytest.raises(DownloadError, match=r"not found.*--data=FILE"):
        download.download()
    assert not list((tmp_path / "cache" / "pallas_bench").iterdir())


def test_a_record_is_a_label_and_then_planes_of_red_green_and_blue_rows(tmp_path):
    record = bytearray(1 + 3072)
    record[0], record[1 + 2 * 1024 + 5 * 32 + 9] = 7, 200
    for name in ("data_batch_1.bin", "test_batch.bin"):
        (tmp_path / name).write_bytes(bytes(len(record)) + record)
    images, labels = cifar_data.load(str(tmp_path)).train
    assert (labels.tolist(), np.argwhere(images).tolist()) == ([0, 7], [[1, 5, 9, 2]])

"""Hashes of the code and the inputs that a run's rows depend on, which `--resume` compares.

Workers import modules and read files that this process never sees. So the user's code is searched
for the modules, files and environment variables that it names.
"""

import contextlib
import hashlib
import importlib.util
import os
import pathlib
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

from pallas_bench import suites
from pallas_bench.options import Options
from pallas_kernels import tuning
from pallas_kernels.hardware import Card

OUR_PACKAGES = ("pallas_bench", "pallas_kernels", "pallas_models")
CODE_SUFFIXES = (".py", ".so")
MODEL_SUFFIXES = ("", ".json", ".txt", ".safetensors", ".bin", ".tar", ".gz", ".onnx", ".onnx_data")
MAX_HASHED_BYTES = 2**24  # A larger file is known by its size and the time of its last change.

IMPORT = re.compile(
    r"""(?:^|[;:])[ \t]*(?:from +(\w+)[\w.]* +import|import +([\w., ]+))"""
    r"""|import_module\(\s*["'](\w+)""",
    re.MULTILINE,
)
FILE_NAME = re.compile(r"""["']([^"'\n]+\.\w+)["']""")
VARIABLE = re.compile(r"""(?:environ(?:\.get)?|getenv)[\[(]\s*["'](\w+)""")
# Secrets must leave no trace in a run, and JAX's choice of device and cache changes no row.
IGNORED_VARIABLE = re.compile(r"KEY|TOKEN|SECRET|PASS|^JAX_.*(PLATFORM|CACHE)", re.IGNORECASE)


def take(
    origins: Sequence[suites.Origin], options: Options, versioned: Collection[str]
) -> dict[str, str]:
    """Returns a hash for each file, module or setting, keyed by its name in a message.

    The packages in `versioned` get no hash, since the run records their versions.
    """
    found = {f"the package {name}": _hash_files(_files_of(name)) for name in OUR_PACKAGES}
    for name, value in options.suite_flags:  # `--shapes` includes those of `--sizes_file`.
        if value:
            found[f"--{name}"] = _hash(repr(value), _hash_files(_model_files(name, value)))
    if options.mode != "tune":  # Tuning writes to the cache itself.
        chosen = options.tuning_cache or tuning.cache_path() or tuning.OFF
        found["the tuning cache"] = _hash_files([pathlib.Path(os.path.expanduser(chosen))])
    of_jax = [x for x in os.environ if x.startswith("JAX_") and not IGNORED_VARIABLE.search(x)]
    found["a JAX_* variable"] = _hash(*(f"{name}={os.environ[name]}" for name in sorted(of_jax)))
    if own := [origin for origin in origins if not origin.built_in]:
        found |= _hash_user_code(own, {*OUR_PACKAGES, *versioned, *sys.stdlib_module_names})
    return found


def of_predictor(card: Card) -> str:
    """Returns a hash of all that turns machine code into a predicted time on this card."""
    package = pathlib.Path(suites.__file__).parents[1]
    files = [*_walk(str(package / "simulator")), *_walk(str(package / "predict"))]
    return _hash(card, _hash_files([*files, package / "codegen" / "launches.py"]))


def _hash_user_code(origins: Sequence[suites.Origin], known: set[str]) -> dict[str, str]:
    found = {"the notebook's cases": _hash(*(origin.pickled for origin in origins))}
    to_search = []
    for origin in (origin for origin in origins if origin.file):
        found[f"the file {origin.file}"] = _hash(origin.text)
        to_search.append((pathlib.Path(os.path.expanduser(str(origin.file))).parent, origin.text))
    # These include the modules whose names were computed.
    to_hash = {name for name in [*sys.modules] if "." not in name and _is_loaded_user_code(name)}

    while to_search or to_hash:
        for name in sorted(to_hash - known):
            known.add(name)
            if files := [file for file in _files_of(name) if file.suffix in CODE_SUFFIXES]:
                found[f"the module {name}"] = _hash_files(files)
                own = [file for file in files if file.suffix == ".py" and not _is_installed(file)]
                to_search += [(f.parent, _content(f).decode(errors="replace")) for f in own]
        to_hash = set()
        for folder, text in to_search:
            to_hash |= _imported_by(text)
            found |= _hash_named_inputs(folder, text)
        to_search = []
    return found


def _imported_by(text: str) -> set[str]:
    """Returns the top-level modules that this code imports, in any of the usual forms."""
    listed = ",".join(map("".join, IMPORT.findall(text)))
    return set(re.findall(r"(?:^|,) *(\w+)", listed))


def _hash_named_inputs(folder: pathlib.Path, text: str) -> dict[str, str]:
    found = {}
    for name in FILE_NAME.findall(text):
        places = [pathlib.Path(os.path.expanduser(name)), folder / name]
        if any(map(os.path.isfile, places)):
            found[f"the file {name} that {folder.resolve().name}/ reads"] = _hash_files(places)
    for name in VARIABLE.findall(text):
        if not IGNORED_VARIABLE.search(name):
            found[f"the variable {name}"] = _hash(os.environ.get(name))
    return found


def _is_installed(path: str | pathlib.Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(pathlib.Path(path).parts)


def _is_loaded_user_code(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    places = spec and (spec.submodule_search_locations or [spec.origin])
    return name != "__main__" and any(x and not _is_installed(x) for x in places or ())


def _files_of(name: str) -> list[pathlib.Path]:
    """Returns the file of a top-level module, or every file of a package, without importing it."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        return [file for root in spec.submodule_search_locations for file in _walk(root)]
    return [pathlib.Path(spec.origin)] if spec and spec.origin else []


def _walk(root: str) -> Iterator[pathlib.Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(x for x in inner if x.isidentifier() and x != "__pycache__")
        yield from (pathlib.Path(folder, x) for x in sorted(names) if not x.startswith("."))


def _model_files(flag: str, value: object) -> Iterator[pathlib.Path]:
    """Yields the local files of the weights or the data that a flag names."""
    names: Iterable[str] = ()
    if flag == "weights" and isinstance(value, tuple):
        names = [location.removeprefix("random:") for _, location in value]
    elif flag in ("data", "onnx_models"):
        names = value if isinstance(value, tuple) else [str(value)]
    for path in (pathlib.Path(os.path.expanduser(name)) for name in names):
        if os.path.isdir(path):
            inside = sorted([*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")])
            yield from (file for file in inside if file.suffix in MODEL_SUFFIXES)
        elif os.path.isfile(path):  # An ONNX file's weights have names such as model.onnx_data.
            yield from sorted(x for x in path.parent.iterdir() if x.name.startswith(path.name))


def _hash_files(files: Iterable[pathlib.Path]) -> str:
    return _hash(*((file.name, _hash(_content(file))) for file in files if os.path.isfile(file)))


def _content(file: pathlib.Path) -> bytes:
    with contextlib.suppress(OSError):
        stat = file.stat()
        if stat.st_size > MAX_HASHED_BYTES:
            return f"{stat.st_size} {stat.st_mtime_ns}".encode()
        with file.open("rb") as stream:
            return stream.read(stat.st_size)
    return b""


def _hash(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
    return digest.hexdigest()[:16]

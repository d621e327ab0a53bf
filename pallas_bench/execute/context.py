"""What a run's numbers depend on, besides the code under test."""

import contextlib
import dataclasses
import datetime
import hashlib
import importlib.metadata
import os
import pathlib
import platform
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

from pallas_bench.errors import UsageError
from pallas_bench.measure.device import Device
from pallas_bench.options import Options
from pallas_bench.suites import Source

UNSTORED = ("arguments", "repeat_flags", "resume")
CUDA = ("jax-cuda13-plugin", "jax-cuda12-plugin", "nvidia-cuda-nvcc")
LIBRARIES = ("nvidia-cublas", "nvidia-cudnn-cu13", "numpy", "flax", "onnxruntime", "torch")


def describe(device: Device, options: Options, sources: Iterable[Source]) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("pallas-bench", "jax", "jaxlib", *CUDA, *LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    commit, card = _git("rev-parse", "HEAD"), device.card
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "mode": options.mode,
        "device": device.kind,
        "platform": device.platform,
        "card": card and dataclasses.asdict(card) | {"smem_bytes": card.arch.smem_bytes},
        "target": options.target(card).name,
        "driver": device.driver,
        "commit": commit,
        "dirty": commit and bool(_git("status", "--porcelain", "--untracked-files=no")),
        "code_hash": _code_hash(sources),
        "flags": {key: value for key, value in options.as_dict().items() if key not in UNSTORED},
        "arguments": options.arguments,
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "versions": versions,
    }


def check_resumable(before: dict[str, Any], now: dict[str, Any]) -> None:
    """One run's rows must come from one device and one version of the code."""
    for key in ("device", "commit", "versions"):
        if before.get(key) != now[key]:
            raise UsageError(
                f"cannot resume: the run's {key} was {before.get(key)}, not {now[key]}"
            )
    if before.get("code_hash", now["code_hash"]) != now["code_hash"]:
        raise UsageError("cannot resume: the cases or the code were edited after the run began")


def _code_hash(sources: Iterable[Source]) -> str:
    """Of what the commit does not cover: edits, cases files, and the modules beside those."""
    files = {os.path.abspath(os.path.expanduser(s.file)): s.text for s in sources if s.file}
    digest = hashlib.sha256(repr([_git("diff", "HEAD", "--", "*.py"), *files.values()]).encode())
    folders = set(map(os.path.dirname, files))
    loaded = {
        getattr(module, "__dict__", {}).get("__file__") or "" for module in [*sys.modules.values()]
    }
    for path in sorted(loaded - set(files)):
        if os.path.dirname(path) in folders:
            with contextlib.suppress(OSError):
                digest.update(pathlib.Path(path).read_bytes())
    return digest.hexdigest()[:16]


def _git(*arguments: str) -> str | None:
    """Asks about the working directory's repository: that is the code that users benchmark."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()

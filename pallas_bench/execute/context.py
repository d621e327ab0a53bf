"""What a run's numbers depend on, besides the code under test."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Sequence
from typing import Any

from pallas_bench.errors import UsageError
from pallas_bench.execute import fingerprints
from pallas_bench.measure.device import Device
from pallas_bench.options import Options
from pallas_bench.suites import Origin

UNSTORED = ("arguments", "repeat_flags", "resume")
CUDA = ("jax-cuda13-plugin", "jax-cuda12-plugin")
LIBRARIES = (
    *("nvidia-cublas", "nvidia-cudnn-cu13", "numpy", "flax", "optax"),
    *("onnxruntime", "jaxonnxruntime", "tokamax", "torch"),
)


def describe(device: Device, options: Options, origins: Sequence[Origin]) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("pallas-bench", "jax", "jaxlib", *CUDA, *LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if device.ptxas:
        versions["ptxas"] = device.ptxas
    commit, card = _git("rev-parse", "HEAD"), device.card
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "mode": options.mode,
        "device": device.kind,
        "platform": device.platform,
        "card": card and dataclasses.asdict(card) | {"smem_bytes": card.arch.smem_bytes},
        "target": options.target(card).name,
        "predictor_hash": fingerprints.of_predictor(options.target(card)),
        "driver": device.driver,
        "commit": commit,
        "dirty": commit and bool(_git("status", "--porcelain", "--untracked-files=no")),
        "working_directory": os.getcwd(),
        # A run with no origins is in a notebook's own process, and is never resumed.
        "fingerprints": fingerprints.take(origins, options, versions) if origins else {},
        "flags": {key: value for key, value in options.as_dict().items() if key not in UNSTORED},
        "arguments": options.arguments,
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "versions": versions,
    }


def check_resumable(before: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuses to mix rows from different devices, code or inputs in one run."""
    for key in ("device", "driver", "commit", "versions", "xla_flags"):
        if before.get(key) != now[key]:
            raise UsageError(
                f"cannot resume: the run's {key} was {before.get(key)!r}, not {now[key]!r}"
            )
    if "fingerprints" not in before:
        raise UsageError("cannot resume: an earlier release began this run")
    # A fingerprint that only one run has is skipped: the file that refers to it is compared.
    was, found = before["fingerprints"], now["fingerprints"]
    if changed := [name for name in was if found.get(name, was[name]) != was[name]]:
        raise UsageError(
            "cannot resume: the code or the inputs were edited after the run began: "
            + ", ".join(changed[:5])
        )


def _git(*arguments: str) -> str | None:
    """Runs git in the working directory, whose repository holds the code that users benchmark."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()

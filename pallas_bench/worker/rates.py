"""Turns samples into a row's figures, and flags the ones that cannot be right."""

import base64
import io
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from pallas_bench.case import BASELINE, Case
from pallas_bench.measure import device, nvml, sampling
from pallas_bench.results import Row
from pallas_bench.results.plain import strict_json
from pallas_kernels.hardware import Card

LAUNCH_MS = 0.005
DISPATCH_MS = 0.1  # Below this, a pipelined call may be waiting for Python.
CLOCK_AGREEMENT = 1.15
MAX_DESCRIPTION_BYTES = 2**24


def floor_ms(row: Row, card: Card) -> float | None:
    """Returns the roofline: the time at the card's sustained rates, which a kernel may beat."""
    tflops = card.sustained_tflops * card.rate(row.precision)
    math_ms = (row.flops or 0) / (tflops * 1e9) if row.precision else 0
    return max(math_ms, (row.bytes or 0) / (card.sustained_gbps * 1e6)) or None


def _peak_tflops(row: Row, card: Card) -> float:
    return card.datasheet_tflops * card.rate(row.precision)


def fill(row: Row, series: sampling.Series, card: Card | None) -> None:
    """Gives a row its times and rates, and warns of those that cannot be trusted."""
    row.samples_ms, row.launches = series.samples_ms, series.launches
    row.time_ms = ms = statistics.median(series.samples_ms)
    row.wall_ms = wall = statistics.median(series.wall_ms)
    row.tflops = row.flops / ms / 1e9 if row.flops else None
    row.gbps = row.bytes / ms / 1e6 if row.bytes else None

    if ends := sampling.drift(series.samples_ms):
        row.warn("it had not settled: {:.3g} ms in early rounds, {:.3g} in late ones".format(*ends))
    slowest_wall = max(CLOCK_AGREEMENT * ms + LAUNCH_MS * (row.launches or 1), DISPATCH_MS)
    if wall > slowest_wall or ms > CLOCK_AGREEMENT * wall + LAUNCH_MS:
        row.warnings.append(f"device time is {ms:.4g} ms but pipelined wall time {wall:.4g} ms")
    if card and card.known and not row.interpreted:
        row.bandwidth_share = row.gbps and row.gbps / card.datasheet_gbps
        too_fast = (row.tflops or 0) > _peak_tflops(row, card) * card.clock_headroom
        too_fast &= not row.inferred  # A kernel may skip work that its reference does, as masked.
        if too_fast or (row.cache == "cold" and (row.bandwidth_share or 0) > 1):
            row.warnings.append("measuring fault: this rate is above the datasheet's peak")
    if states := series.gpu_states:
        others = max(state["other_processes"] for state in states)
        row.gpu_state = {
            "sm_mhz": statistics.median(state["sm_mhz"] for state in states),
            "memory_mhz": statistics.median(state["memory_mhz"] for state in states),
            "throttled": sorted({reason for state in states for reason in state["throttled"]}),
            "other_processes": others,
        }
        if others:
            row.warnings.append(f"the card had {others} other processes on it")
        if reasons := [r for r in row.gpu_state["throttled"] if r not in nvml.HARMLESS]:
            row.warnings.append(f"the card was throttled: {', '.join(reasons)}")


def fill_counts(row: Row, case: Case, card: Card | None) -> None:
    """Adds the rates of a case's `counts`, such as tokens per second, to a row's `extra`."""
    assert row.time_ms
    counts = case.counts or ({} if case.clock == "device" or case.once else {"calls": 1})
    devices = len(device.probe().indices) if case.data_parallel else 1
    if case.data_parallel:
        row.extra["devices"] = devices
    for unit, count in counts.items():
        if unit == "steps":
            row.extra["step_ms"] = row.time_ms / count
        else:
            row.extra[f"{unit}_per_s"] = devices * count * 1e3 / row.time_ms
    if case.counts and row.tflops and row.precision and card and card.known:
        row.extra["mfu"] = row.tflops / _peak_tflops(row, card)


def fill_speedups(rows: Sequence[Row]) -> None:
    baseline = next((row.samples_ms for row in rows if row.impl == BASELINE), None)
    for row in rows:
        if baseline and row.samples_ms:
            if row.impl == BASELINE:
                row.speedup = 1.0
            else:
                row.speedup, interval = sampling.speedup(baseline, row.samples_ms)
                row.speedup_ci = interval or None


def fill_description(row: Row, description: Mapping[str, Any]) -> None:
    """Stores what an `Impl` says about its output, in forms that JSON can hold."""
    for name, value in description.items():
        if name == "image":
            png = io.BytesIO()
            Image.fromarray(np.asarray(value)).save(png, "PNG")
            row.image = base64.b64encode(png.getvalue()).decode()
        elif name == "curves":
            row.curves = strict_json({key: np.ravel(x).astype(float) for key, x in value.items()})
        else:
            row.extra |= strict_json({name: value})
    if len(json.dumps([row.extra, row.curves, row.image])) > MAX_DESCRIPTION_BYTES:
        raise ValueError("what `describe` returned is over the limit of 16 MiB")

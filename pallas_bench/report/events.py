"""TensorBoard event files, written without TensorFlow."""

import datetime
import io
import math
import pathlib
import struct
import time
from collections.abc import Iterable, Iterator, Mapping

from tensorboard.compat.proto import event_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from pallas_bench.report import charts, extras, summary, table, tables
from pallas_bench.results import Row, Run, file_name
from pallas_kernels.files import lock, write_atomically

INTERPRETER = "interpreter (not a GPU time)"
# One run name a line. A run's step is its line number.
INDEX = "steps.txt"


def write(logdir: pathlib.Path, run: Run, images: Mapping[str, bytes], again: bool = False) -> int:
    """Adds a run to the charts, and returns its step.

    A run that they have is left alone, unless it is to be written `again`, as after resuming.
    """
    root = logdir / "tensorboard"
    step, known = _claim_step(root, run)
    if known and not again and not _unwritten(root, step).exists():
        return step
    _unwritten(root, step).touch()
    device = file_name(run.device)
    folders = {root / device: [(step, one) for one in _overview(run, images)]}
    for row in (row for row in run.rows if row.time_ms):
        where = root / (INTERPRETER if row.interpreted else device)
        if row.trial in ("candidate", "finalist"):
            name = file_name(f"{step}-{row.suite}-{row.case}-{row.impl}")
            folders[where / "trials" / name] = [(step, one) for one in _trial(row, name)]
        elif not row.trial:
            scalars = folders.setdefault(where / file_name(row.impl), [])
            scalars += ((step, one) for one in _scalars(row))
        if row.curves:  # Its steps are the job's own, so each run needs a line of its own.
            folders.setdefault(where / file_name(row.impl) / f"run {step}", []).extend(_curves(row))
    for line, tag, value in charts.points(run):
        if value is not None:
            folders.setdefault(root / line, []).append((step, scalar_pb(tag, value)))
    for folder, summaries in folders.items():
        # TensorBoard reads files in the order of their names, and a step that comes out of order
        # hides the later ones. The word sorts after the digits of files that are named by time.
        _save(folder / f"events.out.tfevents.step{step:09}", _wall_time(run), summaries)
    _unwritten(root, step).unlink(missing_ok=True)
    return step


def _unwritten(root: pathlib.Path, step: int) -> pathlib.Path:
    """Returns a marker file that exists while a step's events are incomplete, for a retry."""
    return root / f".unwritten-step{step}"


def _save(file: pathlib.Path, when: float, summaries: Iterable[tuple[int, Summary]]) -> None:
    writer = RecordWriter(data := io.BytesIO())
    writer.write(event_pb2.Event(wall_time=when, file_version="brain.Event:2").SerializeToString())
    for step, one in summaries:
        writer.write(event_pb2.Event(step=step, wall_time=when, summary=one).SerializeToString())
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, data.getvalue())


def _curves(row: Row) -> Iterator[tuple[int, Summary]]:
    for name, values in (row.curves or {}).items():
        for step, value in enumerate(values, 1):
            number = math.nan if value is None else value
            yield step, scalar_pb(f"{row.suite}/{row.case}/{name}", number)


def _claim_step(root: pathlib.Path, run: Run) -> tuple[int, bool]:
    """Returns a run's step, and whether the index had the run already."""
    root.mkdir(parents=True, exist_ok=True)
    name = " ".join(str(run.context.get(key)) for key in ("run", "date", "device"))
    with lock(root / INDEX), open(root / INDEX, "a+b") as index:
        index.seek(0)
        *names, torn = index.read().split(b"\n")
        if name.encode() in names:
            return names.index(name.encode()) + 1, True
        _unwritten(root, len(names) + 1).touch()
        index.truncate(index.tell() - len(torn))  # A full disk may have left half a line.
        index.write(f"{name}\n".encode())
    return len(names) + 1, False


def _wall_time(run: Run) -> float:
    try:
        return datetime.datetime.fromisoformat(run.context["date"]).timestamp()
    except (KeyError, TypeError, ValueError):
        return time.time()


def _overview(run: Run, images: Mapping[str, bytes]) -> Iterator[Summary]:
    # As aligned text: TensorBoard breaks a Markdown table's cells in the middle of a number.
    yield text_pb("table", table.code_block(summary.as_plain_text(run)))
    yield text_pb("context", summary.context_markdown(run))
    yield text_pb("commit", table.escape(str(run.context.get("commit") or "unknown")))
    for name, png in images.items():
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(width=width, height=height, encoded_image_string=png)
        value = Summary.Value(tag=name.removesuffix(".png"), image=image)
        yield Summary(value=[value])


def _scalars(row: Row) -> Iterator[Summary]:
    metrics = {"tflops": row.tflops, "speedup": row.speedup, "time_ms": row.time_ms}
    if not row.precision:
        metrics["gbps"] = row.gbps
    metrics |= {name: row.extra[name] for name in extras.names([row]) if name != "calls_per_s"}
    description = tables.INTERPRETED if row.interpreted else None
    for name, value in metrics.items():
        if value is not None:
            yield scalar_pb(f"{row.suite}/{row.case}/{name}", value, description)


def _trial(row: Row, name: str) -> Iterator[Summary]:
    facts = {"case": row.case, "impl": row.impl_name, "interpreted": row.interpreted}
    yield hparams.hparams_pb({**facts, "round": row.trial, **(row.config or {})}, trial_id=name)
    prefix = "trial/interpreted_" if row.interpreted else "trial/"
    yield scalar_pb(f"{prefix}time_ms", row.time_ms)
    yield scalar_pb(f"{prefix}wall_ms", row.wall_ms)
    if row.prediction:
        yield scalar_pb("trial/predicted_ms", row.prediction["time_ms"])

"""TensorBoard event files, written without TensorFlow."""

import datetime
import io
import json
import math
import pathlib
import struct
import time
from collections.abc import Collection, Iterable, Iterator, Mapping

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto import event_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from pallas_bench.report import cards, charts, summary, table
from pallas_bench.results import Row, Run, file_name
from pallas_kernels.files import lock, write_atomically

# One run name a line. A run's step is its line number.
INDEX = "steps.txt"
# The line that has every run's verdict and text, whatever its device.
ANSWERS = "answers"


def write(logdir: pathlib.Path, run: Run, images: Mapping[str, bytes], again: bool = False) -> int:
    """Adds a run to TensorBoard, and returns its step.

    Unless `again` is set, a run is left alone if it is there in today's form with the same verdict.
    """
    root = logdir / "tensorboard"
    step, known = _claim_step(root, run)
    entry, written = cards.entry(step, run), _read_entry(root, step)
    if written and not again and entry.word in (written.word, "UNKNOWN"):
        return step
    _entry_file(root, step).unlink(missing_ok=True)
    earlier = (_read_entry(root, step - back) for back in range(1, min(step, cards.RECENT_RUNS)))
    folders = {
        root / ANSWERS: [(step, one) for one in _answer(run, [entry, *filter(None, earlier)])],
        root / file_name(run.device): [(step, _plot(*named)) for named in images.items()],
    }
    for row in (row for row in run.rows if row.time_ms):
        line = root / charts.measured_line(run, row)
        if row.trial in ("candidate", "finalist"):
            name = file_name(f"{step}-{row.suite}-{row.case}-{row.impl}")
            folders[line.parent / "trials" / name] = [(step, one) for one in _trial(row, name)]
        if row.curves:  # Its steps are the job's own, so each run needs a line of its own.
            folders.setdefault(line / f"run {step}", []).extend(_curves(row))
    for point in charts.points(run):
        scalar = scalar_pb(point.tag, point.value, point.description)
        folders.setdefault(root / point.line, []).append((step, scalar))
    files = {folder / _file_name(step): found for folder, found in folders.items() if found}
    for file, summaries in files.items():
        _save(file, _wall_time(run), summaries)
    if known:
        _remove_other_forms(root, step, _wall_time(run), files)
    write_atomically(_entry_file(root, step), json.dumps(entry))
    return step


def _file_name(step: int) -> str:
    # TensorBoard reads files in the order of their names, and a step that comes out of order hides
    # the later ones. The word sorts after the digits of files that are named by time.
    return f"events.out.tfevents.step{step:09}"


def _entry_file(root: pathlib.Path, step: int) -> pathlib.Path:
    """Returns the file of a step's line in the list of recent runs. It is written last."""
    return root / ANSWERS / f"step{step:09}.json"


def _read_entry(root: pathlib.Path, step: int) -> cards.Entry | None:
    """Returns None if the step is incomplete or damaged, or if an earlier release wrote it."""
    try:
        return cards.Entry(*json.loads(_entry_file(root, step).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _remove_other_forms(
    root: pathlib.Path, step: int, when: float, kept: Collection[pathlib.Path]
) -> None:
    """Removes the events that a step had before it was written again."""
    for file in [file for file in root.rglob("events.out.tfevents.*") if file not in kept]:
        if file.name == _file_name(step) or _first_release_wrote(file, step, when):
            file.unlink()


def _first_release_wrote(file: pathlib.Path, step: int, when: float) -> bool:
    """Whether the first release wrote this file for this step. It put no step in the name."""
    if not file.name.split(".")[3].isdigit():
        return False
    events = LegacyEventFileLoader(str(file)).Load()
    first = next((event for event in events if event.HasField("summary")), None)
    if not first or first.wall_time != when:
        return False
    return first.step == step or file.parent.name == f"run {step}"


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
        index.truncate(index.tell() - len(torn))  # A full disk may have left half a line.
        index.write(f"{name}\n".encode())
    return len(names) + 1, False


def _wall_time(run: Run) -> float:
    try:
        return datetime.datetime.fromisoformat(run.context["date"]).timestamp()
    except (KeyError, TypeError, ValueError):
        return time.time()


def _answer(run: Run, recent: list[cards.Entry]) -> Iterator[Summary]:
    for title, png in cards.draw(run, recent).items():
        yield _image(f"{charts.LATEST}/{title}", png)
    yield text_pb("answer", summary.answer_markdown(run))
    # As aligned text: TensorBoard breaks a Markdown table's cells in the middle of a word.
    yield text_pb("context", table.code_block(summary.context_as_plain_text(run)))
    yield text_pb("table", table.code_block(summary.tables_as_plain_text(run)))


def _plot(name: str, png: bytes) -> Summary:
    """Groups the plots by their suite, with which each file's name starts."""
    stem = name.removesuffix(".png")
    return _image(f"{stem.partition('.')[0]}, plots/{stem}", png)


def _image(tag: str, png: bytes) -> Summary:
    width, height = struct.unpack(">II", png[16:24])
    image = Summary.Image(width=width, height=height, encoded_image_string=png)
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def _trial(row: Row, name: str) -> Iterator[Summary]:
    facts = {"case": row.case, "impl": row.impl_name, "interpreted": row.interpreted}
    yield hparams.hparams_pb({**facts, "round": row.trial, **(row.config or {})}, trial_id=name)
    prefix = "trial/interpreted_" if row.interpreted else "trial/"
    yield scalar_pb(f"{prefix}time_ms", row.time_ms)
    yield scalar_pb(f"{prefix}wall_ms", row.wall_ms)
    if row.prediction:
        yield scalar_pb("trial/predicted_ms", row.prediction["time_ms"])

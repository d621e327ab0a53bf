"""Paths that are too long, files with no end, control characters, and a disk that fills."""

import errno
import os

import pytest

from pallas_bench import compare, main, runner
from pallas_bench.cli import command_line
from pallas_bench.errors import Exit, UsageError
from pallas_bench.report import __main__ as report
from pallas_bench.report import events, google_benchmark, summary
from pallas_bench.report.progress import Progress
from pallas_bench.results import store
from pallas_bench.results.rows import Row
from pallas_models.io import checkpoints
from pallas_models.io.errors import InputError

LONG = "/" + "x" * 5000
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b1m\u202e"


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (compare, "{0} {0}"),
        (report, "{0}"),
        (main, "--resume={0}"),
        (main, "--resume --logdir={0}"),
        (main, "--cases={0}"),
        (main, "--flagfile={0}"),
        (main, "--suite=sweep --sizes_file={0}"),
        *(
            (main, f"--suite=sweep --shapes=8x8x8 --impls=xla --{flag}={{0}}")
            for flag in ("logdir", "baseline", "benchmark_out")
        ),
        (main, "--suite=gpt2 --weights={0}"),
        (main, "--suite=diffusion --weights={0}"),
        (main, "--suite=cifar --data={0}"),
        (main, "--suite=onnx --onnx_models={0}.onnx"),
    ],
)
def test_a_path_that_is_too_long_gets_a_message(command, arguments):
    with pytest.raises(UsageError, match=r"xxxx|is not installed"):
        command.main(arguments.format(LONG).split())


@pytest.mark.parametrize("name", [store.RESULTS, store.JOURNAL])
def test_a_run_is_read_only_up_to_the_limit(tmp_path, monkeypatch, name):
    store.Recorder(tmp_path, {})
    monkeypatch.setattr(store, "MAX_BYTES", 100)
    reader, writer = os.pipe()  # Like /dev/zero, it has no size. Unlike it, it ends.
    os.write(writer, bytes(1000))
    os.close(writer)
    (tmp_path / name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to(f"/dev/fd/{reader}")
    with pytest.raises(UsageError, match="larger than"):
        store.load(tmp_path)
    os.close(reader)


def test_a_config_is_read_only_up_to_the_limit(tmp_path):
    (tmp_path / "config.json").symlink_to("/dev/zero")
    with pytest.raises(InputError, match="larger than the limit of 64 MiB"):
        checkpoints.read_json(tmp_path / "config.json")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_that_is_not_utf8_gets_one_message(tmp_path, encoding):
    (path := tmp_path / "file").write_bytes("# café".encode(encoding))
    for flag in ("flagfile", "cases"):
        with pytest.raises(UsageError, match=f"--{flag} .*file is not UTF-8 text; save it as"):
            main.main([f"--{flag}={path}"])
    with pytest.raises(InputError, match="file is not UTF-8 text; save it as"):
        checkpoints.read_json(path)


def test_no_control_character_reaches_a_terminal(capsys):
    texts = dict.fromkeys(("suite", "title", "note", "message", "shape", "repeat"), ESCAPES)
    rows = [
        Row(case=ESCAPES, impl="xla", time_ms=1.0, warnings=[ESCAPES], **texts),
        Row(case=ESCAPES, impl="pallas", kind="pallas", status="wrong", **texts),
    ]
    run = store.Run({"device": ESCAPES}, rows)
    summary.print_lines([*summary.console_lines(run), ESCAPES])
    command_line.complain(UsageError(ESCAPES))
    (progress := Progress()).advance(rows)
    progress.warn(ESCAPES)
    shown = [*capsys.readouterr(), summary.markdown(run)]
    shown += [google_benchmark.render(run, form, False) for form in ("console", "csv", "json")]
    shown.append("".join(map(str, runner.Outcome(run, None, [], Exit.OK).console_lines())))
    for text in shown:
        assert "2J" in text and not set(text) & set("\x1b\x07\x9b\u202e")


def test_report_writes_the_events_once_the_disk_has_room(tmp_path, monkeypatch):
    rows = [Row(suite="s", case="c", impl="xla", time_ms=1.0)]
    store.Recorder(tmp_path, {"run": "r", "device": "d"}, rows)
    arguments = [str(tmp_path), f"--logdir={tmp_path}"]
    monkeypatch.setattr(report.plots, "plots", lambda run: {})

    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="No space left"):
        patch.setattr(events, "write_atomically", full)
        report.main(arguments)
    assert report.main(arguments) == 0
    assert [file.name for file in tmp_path.glob("tensorboard/d/xla/*")] == [
        "events.out.tfevents.step000000001"
    ]
    monkeypatch.setattr(events, "write_atomically", full)
    assert report.main(arguments) == 0  # It has the run now, and writes nothing.


def test_half_a_line_in_the_index_of_steps_is_dropped(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / "tensorboard" / events.INDEX).write_text("an earlier run\nhalf a li")
    run = store.Run({"run": "r"}, [])
    assert [events.write(tmp_path, run, {}) for _ in range(2)] == [2, 2]

"""The rates, descriptions and sizes of model cases, from the command to TensorBoard."""

import pytest
from PIL import Image
from tensorboard.backend.event_processing import event_accumulator
from tensorboard.util import tensor_util

from support import PLANTED, bench


@pytest.mark.slow
def test_a_models_row_from_end_to_end(tmp_path):
    run = bench(tmp_path, f"--cases={PLANTED / 'model_cases.py'}")
    statuses = {(row["case"], row["impl"]): row["status"] for row in run.rows}
    assert statuses == {
        ("job@64", "xla"): "ok",
        ("job@64", "rough"): "ok",
        ("job@64", "too_rough"): "wrong",
        ("long", "xla"): "ok",
    }
    row = run.row("job@64", "xla")
    assert row["extra"]["step_ms"] == pytest.approx(row["time_ms"] / 3)
    assert row["extra"]["tokens_per_s"] == pytest.approx(64e3 / row["time_ms"])
    assert row["extra"]["start_ms"] > 0 and row["extra"]["peak_bytes"] >= 2 * 4 * 64
    assert (row["bytes"], run.row("job@64", "rough")["bytes"]) == (512, 64)

    assert len(run.row("long", "xla")["samples_ms"]) == 1
    assert (run.folder / "log.txt").read_text().count("the long job ran") == 1

    assert "50.00%" in run.stdout and "\x1b" not in run.stdout
    assert "<b>" not in (run.folder / "summary.md").read_text()
    assert Image.open(run.folder / "model_cases.job@64.xla.png").size == (6, 4)
    (folder,) = tmp_path.glob("tensorboard/*/xla/run 1")
    curve = (
        event_accumulator.EventAccumulator(str(folder)).Reload().Tensors("model_cases/job@64/loss")
    )
    points = [(event.step, float(tensor_util.make_ndarray(event.tensor_proto))) for event in curve]
    assert points == [(1, 3), (2, 2), (3, 1)]

"""What reports say first, for a run with no card and for a made-up one with a card."""

import csv
import dataclasses
import pathlib

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import fake_card
from pallas_bench.case import named_after
from pallas_bench.cli import flags
from pallas_bench.execute import planning, selection
from pallas_bench.measure import clocks, device
from pallas_bench.options import Options
from pallas_bench.report import answer, charts, publish, summary, tables
from pallas_bench.results import store
from pallas_bench.suites import Origin, load
from pallas_bench.worker import profiling, rates
from pallas_kernels.hardware import H100
from support import ROOT, bench

BF16 = "bf16_matmul_m=4096,n=4096,k=4096"
CODE = {"card": "h100", "registers": 168, "spill_bytes": 0, "serialized": False, "launches": 1}
CODE |= {"smem_bytes": 2**17, "occupancy": 0.1875}


def matmul_plan(card):
    options = Options(suite=("matmul",))
    here = dataclasses.replace(device.host(), card=card, platform="gpu" if card else "cpu")
    selected = selection.select([Origin("matmul")], options)
    return planning.Planner(here, options, pathlib.Path()).plan(selected)


def predicted(ms, **more):
    """A prediction with a range of a tenth on each side, for a row of one simulated kernel."""
    times = {"time_ms": ms, "low_ms": 0.9 * ms, "high_ms": 1.1 * ms}
    common = times | {"limit": "tensor cores", "by": "simulator"} | more
    stalls = [
        {"role": role, "cause": cause, "site": f"/src/matmul/k.py:{at}", "share": share}
        | {"source": f"line_{at}()"}
        for role, cause, at, share in [
            ("warps 0-7 (MMA)", "tensor cores", 30, 0.68),
            ("warps 0-7 (MMA)", "loads", 28, 0.3),
            ("warps 0-7 (MMA)", "its own instructions", 29, 0.02),
            ("warp 8 (loads)", "a free stage", 12, 1.0),
        ]
    ]
    kernel = {"name": "gemm", "kind": "pallas", "launches": 1} | common
    if "refused" not in more:
        kernel |= {"busy": {"L2": 0.7, "tensor cores": 0.6, "MUFU": 0.01}, "stalls": stalls}
    return {"card": "h100", "checked": True, "kernels": [kernel]} | common


def console(run):
    """The console's text, with each run of spaces or line breaks made one space."""
    return " ".join(" ".join(map(str, summary.console_lines(run))).split())


def one_case(run, *impls):
    run.rows = [r for r in run.rows if r.full_size_key.case == BF16 and r.impl in impls]
    return [next(r for r in run.rows if r.key[1:] == (BF16, impl)) for impl in impls]


def made_up(card, seed=0):
    """The matmul suite's own rows, with invented figures."""
    rng, planned = np.random.default_rng(seed), matmul_plan(card)
    rows = {row.key: row for row in planned.rows}
    kind = "made-up card" if card else "CPU (made up)"
    for row in rows.values():
        floor = rates.floor_ms(row, H100)
        if row.kind == "pallas" and not row.stands_in_for:
            row.status, row.code, row.floor_ms = "compiled", dict(CODE), floor
            row.prediction = predicted(1.1 * floor)
        elif row.impl == "xla" and not row.stands_in_for:
            row.prediction = predicted(1.5 * floor, by="model")
            del row.prediction["kernels"]
        if row.interpreted:
            row.checked_on, row.rel_error = "emulator", 1e-7
        elif card or row.kind != "pallas":
            row.status, row.device, row.clock, row.rel_error = "ok", kind, "cupti", 1e-7
            row.platform = "gpu" if card else "cpu"
            row.checked_on = "card" if row.kind == "pallas" else None
            row.time_ms = floor * (1.5 if row.impl == "xla" else rng.uniform(1.05, 1.4))
            row.speedup, row.tflops = 1.5 * floor / row.time_ms, row.flops / row.time_ms / 1e9
            row.speedup_ci = None if row.impl == "xla" else [0.99 * row.speedup, 1.01 * row.speedup]
    context = {"run": str(seed), "device": kind, "mode": "bench", "flags": {"suite": ["matmul"]}}
    context |= {"card": dataclasses.asdict(card) if card else None, "target": "h100"}
    return store.Run(context, list(rows.values()))


@pytest.mark.parametrize("card", [None, H100], ids=["no card", "card"])
def test_the_matmul_run_is_short_and_each_footnote_is_for_a_column_shown(card):
    run = made_up(card)
    lines = [str(line) for line in summary.console_lines(run)]
    assert lines[0].startswith("21 of 21 Pallas kernels are right")
    assert len(lines) <= 50 and max(map(len, lines)) <= 100  # The command adds progress and paths.
    whole = tables.brief_then_whole(run)
    notes = [note for table in whole for note in (*table.legend.items(), *table.footnotes)]
    assert len(notes) == len(set(notes))
    assert any("roofline time" in table.legend for table in whole) == (card is None)


def test_a_cards_answer_has_the_mean_the_ends_and_the_roofline():
    run = made_up(H100)
    ours = [row for row in run.rows if row.ours]
    for row in ours:
        row.speedup, row.time_ms = 1.0, 2 * row.floor_ms
    ours[0].speedup, ours[1].speedup = 2.0**21, 0.5
    ours[2].code["spill_bytes"] = 8
    ours[3].speedup = 2.0
    assert [line for line in answer.lines(run)[1:] if "Predictions" not in line] == [
        "Speedup over XLA: 2.00x, the geometric mean of 21 rows.",
        f"Best: 2097152.00x, pallas on {ours[0].case}.",
        f"Worst: 0.50x, pallas_auto on {ours[1].case}.",
        "Share of the roofline: 50%.",
        f"Slow code: pallas on {ours[2].case}: spills 8 bytes",
    ]


def test_a_kernel_that_failed_or_was_not_checked_is_not_called_right():
    run = made_up(None)
    first, second, third, *_ = (row for row in run.rows if row.interpreted)
    first.status, first.message, first.counters = "wrong", "relative error 1", None
    second.status, second.message, second.counters = "unsupported", "too few tiles", None
    first.rel_error, second.rel_error = 1.0, None
    third.doubt("the check proves nothing: zeros would pass")
    said = answer.lines(run)
    assert said[0].startswith("18 of 21") and "1 not checked: too few tiles." in said
    assert f"Wrong: pallas on {first.stands_in_for}: on 256x384x576, relative error 1" in said
    assert not any("Speedup" in line or "No machine code" in line for line in said)


def test_the_answer_names_a_kernels_warning_before_any_other():
    run = made_up(H100)
    xla, ours = run.rows[0], next(row for row in run.rows if row.ours)
    xla.warn("it had not settled")
    assert answer.lines(run)[-1] == f"Warning: xla on {xla.case}: it had not settled"
    ours.warn("throttled")
    assert answer.lines(run)[-1] == f"Warning (2 rows have one): pallas on {ours.case}: throttled"


def test_with_no_card_each_kernel_is_called_against_xlas_prediction():
    run = made_up(None)
    slower, close, refused, alone, *_ = (row for row in run.rows if row.ours and row.code)
    slower.prediction = predicted(3 * slower.floor_ms)
    close.prediction = predicted(1.4 * close.floor_ms)
    refused.prediction = predicted(refused.floor_ms, refused="it uses atom.cas")
    alone.prediction = {"time_ms": 2.0, "limit": "L2"}
    calls = "17 predicted faster, 1 too close to call, 1 predicted slower, 1 roofline only"
    assert answer.lines(run)[1] == f"Not run on a GPU. For H100, against XLA: {calls}."
    text = console(run)
    assert "pallas 266 (242-296) 532 (484-591) TFLOP/s predicted slower tensor cores" in text
    assert "pallas 2727 (2479-3030) 2000 (1818-2222) GB/s predicted faster" in text
    assert "roofline only, 624 µs: it uses atom.cas" in text
    assert "cost model" in text and "2.00 ms" in text
    assert f"Furthest from its roofline: pallas on {slower.case}. Busy: tensor cores 60%" in text
    assert "warps 0-7 (MMA) 68% on tensor cores (matmul/k.py:30); warp 8 (loads) 100%" in text
    assert "published" not in text


def test_a_users_kernel_gets_its_figures_its_kernels_and_their_stalls():
    run = made_up(None)
    xla, ours = one_case(run, "xla", "pallas")
    ours.must_check, ours.prediction["checked"] = True, False
    ours.prediction["kernels"].append(predicted(0.002)["kernels"][0] | {"name": "fix_up"})
    assert xla.timed_on_cpu
    xla.time_ms = 4321.0
    assert answer.lines(run)[1:3] == [
        "Not run on a GPU. For H100, it is predicted at 725 TFLOP/s (660-806), bound by tensor "
        "cores, and XLA at 532 (484-591): predicted faster.",
        "No published times exist for H100 to check this prediction, so the range is wider.",
    ]
    text = console(run)
    assert "pallas 725 TFLOP/s (660-806) 189 µs 1.36x (1.12-1.67) predicted faster" in text
    assert "fix_up 2.00 µs tensor cores tensor cores 60%, L2 70% " in text
    assert "30% loads matmul/k.py:28 line_28()" in text
    assert "k.py:29" not in text and "MUFU" not in text and "4.32 s" not in text


def test_a_library_that_beats_our_kernel_is_shown_although_xla_does_not():
    run = made_up(None)
    xla, ours = one_case(run, "xla", "pallas")
    library = dataclasses.replace(xla.ended("skipped", "it needs a card"), impl="cudnn")
    library.time_ms, library.prediction = None, predicted(0.7 * ours.floor_ms, by="model")
    run.rows.append(library)
    text = console(run)
    assert "(484-591): predicted faster. Against cudnn: 1 predicted slower." in text
    assert "cudnn 1140 (1036-1267)" in text


def test_a_time_from_the_cost_model_says_so():
    run = made_up(None)
    _, ours = one_case(run, "xla", "pallas")
    ours.prediction |= {"by": "model", "checked": False, "kernels": []}
    text = console(run)
    assert "1 row could not be simulated" in text and "tensor cores (cost model)" in text
    assert "published" not in text


def test_a_wrong_kernel_comes_first_and_gets_no_speed():
    run = made_up(None)
    small = next(row for row in run.rows if row.interpreted)
    small.status, small.message = "wrong", "relative error 1"
    assert answer.lines(run)[1].startswith("Wrong: ")
    assert answer.lines(run)[2].endswith("against XLA: 20 predicted faster.")
    for first, *_ in (tables.brief(run), tables.brief_then_whole(run)):
        assert first.groups[0][1][0].remark.startswith("wrong: ")


def test_a_card_shows_how_far_each_prediction_was_off():
    run = made_up(H100)
    _, ours = one_case(run, "xla", "pallas")
    ours.time_ms = ours.prediction["time_ms"] / 1.3
    said = "Predictions were off by 15% on average, and the range held 1 of 2 measured times."
    assert f"{said} Furthest off: +30%, pallas on {BF16}." in answer.lines(run)
    assert " +30%! " in console(run) and "predicted faster" not in console(run)
    whole = summary.markdown(run)
    assert "| pallas | 146 µs | cupti | 189 µs | 171 µs to 208 µs | +30% | no |" in whole
    assert "| 258 µs | 233 µs to 284 µs | +0% | yes |" in whole


def test_an_earlier_releases_cost_model_is_not_taken_for_the_simulator():
    run = store.load(ROOT / "tests/formats/results_1.json")
    text = summary.markdown(run)
    assert "cost model" in text and "13.4 µs" in text and "predicted" not in text.lower()
    lines = {point.line for point in charts.points(run) if "PREDICTED" in point.tag}
    assert lines and all(line.endswith("(cost model)") for line in lines)


def test_the_legend_explains_only_the_parts_of_a_config_that_are_shown():
    run = made_up(None)
    for row in run.rows:
        row.config_type, row.config_label = "MatmulConfig", "sm80 64x128x64 s3 w1x4"
        row.config = {"kernel": "sm80", "tile_m": 64, "tile_n": 128, "tile_k": 64, "stages": 3}
        row.config |= {"warps_m": 1, "warps_n": 4, "tma": False, "split_k": 1, "multicast": "none"}
    (table,) = (table for table in tables.tables(run) if "config" in table.columns)
    meanings = "sm80 the mma.sync kernel, tile m x n x k, s stages, w warps along m x n."
    assert table.legend["config"] == meanings


def test_a_t4_gets_its_times_and_one_line_about_the_kernels():
    run = made_up(None)
    run.context |= {"platform": "gpu", "device": "Tesla T4"}
    assert [table.title[:28] for table in tables.brief(run)] == ["matmul: measured on Tesla T4"]
    assert answer.lines(run)[1].startswith("They need an NVIDIA card from Ampere on, so none ran")


def test_no_chart_mixes_a_measurement_with_anything_else(tmp_path):
    run = made_up(None)
    tags = {}
    for point in charts.points(run):
        tags.setdefault(point.tag, set()).add(point.line.partition("/")[0])
    assert all(len(sources) == 1 for sources in tags.values())
    for tag, (source,) in tags.items():
        assert source.startswith("CPU") != ("PREDICTED" in tag)
    (tmp_path / "run").mkdir()
    assert publish.publish(run, tmp_path / "run") == []
    assert {"matmul.png", "matmul.measured.png"} <= {p.name for p in (tmp_path / "run").iterdir()}
    folder = tmp_path / "tensorboard/compiled for H100/pallas"
    written = EventAccumulator(str(folder)).Reload().Tags()["tensors"]
    assert "2 matmul, PREDICTED, not measured: TFLOP∕s/bf16 4096x4096x4096" in written
    assert all("PREDICTED" in tag for tag in written)
    with open(tmp_path / "run/results.csv") as file:
        (ours,) = (x for x in csv.DictReader(file) if (x["case"], x["impl"]) == (BF16, "pallas"))
    assert not ours["time_ms"] and float(ours["predicted_ms"]) == pytest.approx(0.1895, 1e-3)
    assert min(written).startswith(charts.SUMMARY)


def test_a_cpu_times_each_distinct_problem_once():
    planned = matmul_plan(None)
    work = [(row.inputs_hash, row.impl) for task in planned.on_device for row in task.rows]
    assert len(work) == len(set(work))
    copies = {row.key for rows in planned.copies.values() for row in rows}
    filled = copies | {row.key for row in planned.rows}
    assert copies and filled <= set(planned.order)
    # A CPU times the int8 cases only as their stand-ins, so these places stay empty.
    for key in set(planned.order) - filled:
        assert key.impl in ("numpy", "xla_bf16") and "_i8_" in key.case and "@" not in key.case
    assert matmul_plan(H100).copies == {}


def test_the_profile_adds_up_each_kernels_launches():
    details = "regs:168 static_shared:0 grid:132,1,1 block:384,1,1 occ_pct:18.75"
    calls = [[(0, 3e6, "gemm"), (2e6, 4e6, "add"), (4e6, 5e6, "add")]] * profiling.CALLS
    launches = [
        clocks.Launch(1e7 * index + start, 1e7 * index + end, name, details)
        for index, call in enumerate(calls)
        for start, end, name in call
    ]
    gemm, add = profiling.by_kernel(launches)
    assert (gemm["time_ms"], gemm["share"], add["launches"]) == pytest.approx((3, 0.6, 2))
    run = made_up(H100)
    run.rows[0].profile = {"kernels": [gemm, add]}
    assert "gemm           1  3.00 ms    60%   168  132,1,1" in summary.as_plain_text(run)


def test_a_models_smaller_cases_are_labelled_with_their_own_shapes():
    cases = load(Origin("gpt2"), flags.parse(["--suite=gpt2", "--weights=random"]).options).values()
    smaller = [named_after(case, x) for case in cases for x in (case.stand_in, case.on_cpu) if x]
    assert len({small.title for small in smaller}) == len({small.name for small in smaller}) > 4
    assert all(small.shape in small.title for small in smaller)


@pytest.mark.compiles
@pytest.mark.slow
def test_a_run_on_the_fake_card_compares_both_rows_with_their_predictions(tmp_path):
    cases = f"--cases={ROOT / 'examples/custom_kernel.py'}"
    done = bench(tmp_path / "runs", cases, device="gpu", **fake_card.variables(tmp_path))
    assert done.status == 0, done.stdout + done.stderr
    assert "of 2 measured times" in " ".join(done.stdout.split())
    whole = (done.folder / "summary.md").read_text()
    for row in done.rows:
        error = row["prediction"]["time_ms"] / row["time_ms"] - 1
        inside = row["prediction"]["low_ms"] <= row["time_ms"] <= row["prediction"]["high_ms"]
        assert f"| {error:+.0%} | {'yes' if inside else 'no'} |" in whole

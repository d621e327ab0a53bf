"""The plots of a run: each is one panel whose text can be read in TensorBoard."""

import dataclasses
import io
import itertools

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from PIL import Image

from pallas_bench.report import plot_labels, plots
from pallas_bench.results import Row, Run, figure
from pallas_kernels.hardware import H100

CARD_WIDTH = 310  # In pixels, as TensorBoard shows an image.


def case(name, measured, impls=("xla", "pallas"), suite="matmul", speedup=1.25, **fields):
    """Returns the rows of a case in which XLA takes 1 ms, and so reaches 500 TFLOP/s."""
    rows = []
    for impl in impls:
        ms = 1.0 if impl == "xla" else 1 / speedup
        work = {"flops": 5 * 10**11, "bytes": 10**8, "precision": "bf16"} | fields
        row = Row(suite=suite, case=name, impl=impl, **work)
        row.kind = "xla" if impl.startswith("xla") else "pallas"
        row.prediction = {"time_ms": ms, "low_ms": 0.9 * ms, "high_ms": 1.1 * ms}
        row.prediction |= {"limit": "tensor cores", "by": "simulator", "card": "h100"}
        if measured:
            row.time_ms, row.speedup = ms, 1 / ms
            row.tflops, row.gbps = row.flops / ms / 1e9, row.bytes / ms / 1e6
        rows.append(row)
    return rows


def run_of(*cases, card=None):
    context = {"device": "made-up device", "target": "h100", "flags": {"suite": ["matmul"]}}
    return Run(context | {"card": card and dataclasses.asdict(card)}, [*itertools.chain(*cases)])


def shapes(count, measured):
    names = (f"bf16_{128 * n}x4096x4096" for n in range(1, count + 1))
    return [case(name, measured, speedup=1 + n / 100) for n, name in enumerate(names)]


class Drawn:
    """A plot, checked for what all plots promise. It has its `text`, and its bars' `colours`."""

    def __init__(self, run, name):
        figure.render(lambda blank: self._draw(plots.drawings(run)[name], blank))

    def _draw(self, drawing, blank):
        drawing(blank)
        renderer = FigureCanvasAgg(blank).get_renderer()
        ticks = set()
        for axis in (axis for axes in blank.axes for axis in (axes.xaxis, axes.yaxis)):
            low, high = sorted(axis.get_view_interval())
            places = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
            ticks |= {label for place, label in places if low <= place <= high}
        texts = [*blank.texts, *(text for axes in blank.axes for text in axes.texts), *ticks]
        texts = [text for text in texts if text.get_text()]
        assert len(blank.axes) <= 1
        boxes = {text: text.get_window_extent(renderer).padded(-2) for text in texts}
        for text, box in boxes.items():
            assert text.get_size() * CARD_WIDTH / figure.WIDTH >= 8.5
            assert all(blank.bbox.contains(*corner) for corner in box.corners()), text
        for (one, box), (other, other_box) in itertools.combinations(boxes.items(), 2):
            assert not box.overlaps(other_box), (one, other)
        self.title = texts[0].get_text()
        self.text = " ".join(" ".join(text.get_text() for text in texts).split())
        self.colours = [to_hex(bar.get_facecolor()) for axes in blank.axes for bar in axes.patches]


@pytest.mark.parametrize("kind", ["measured", "predicted"])
def test_a_suite_has_an_overview_and_then_our_bars_beside_xlas(kind):
    run = run_of(*shapes(3, kind == "measured"))
    assert list(plots.plots(run)) == ["matmul.png", f"matmul.{kind}-tflops.png"]
    overview, bars = Drawn(run, "matmul"), Drawn(run, f"matmul.{kind}-tflops")
    assert overview.title == f"matmul: {kind} speedup over XLA" and "1.02x" in overview.text
    assert bars.title == f"matmul: {kind} TFLOP/s" and "All are bf16." in bars.text
    assert "256x4096x4096" in bars.text and "500 505" in bars.text
    assert bars.colours == [figure.COLOURS[impl].lower() for impl in ("xla", "pallas")] * 3
    assert Image.open(io.BytesIO(plots.plots(run)["matmul.png"]())).size == (620, 430)


def test_a_cpus_times_are_kept_apart_from_predictions():
    run = run_of(*shapes(2, False), case("small", True, ["xla", "xla_bf16"]))
    assert list(plots.drawings(run)) == ["matmul", "matmul.predicted-tflops", "matmul.measured"]
    measured = Drawn(run, "matmul.measured").text
    assert "made-up device" in measured and "predicted" not in measured
    assert "measured" not in Drawn(run, "matmul").text


def test_one_case_has_one_plot_and_a_users_kernel_has_our_colour():
    run = run_of(case("mine", True, ["xla", "my_kernel"]))
    assert list(plots.plots(run)) == ["matmul.png"]
    drawn = Drawn(run, "matmul")
    assert "625 (1.25x)" in drawn.text and drawn.colours[1] == figure.COLOURS["pallas"].lower()


def test_each_page_has_one_unit():
    run = run_of(*shapes(2, False), case("sum", False, flops=0))
    assert list(plots.drawings(run))[1:] == ["matmul.predicted-tflops", "matmul.predicted-gbps"]
    assert Drawn(run, "matmul.predicted-gbps").title == "matmul: predicted GB/s (2 of 2)"


def test_a_models_case_has_its_own_rate_and_lonely_bars_share_a_plot():
    rates = {"decode": "tokens_per_s", "train": "images_per_s"}
    run = run_of(*(case(name, True, extra={rate: 9e4}) for name, rate in rates.items()))
    assert Drawn(run, "matmul.measured-rate-2").title == "matmul: measured images/s (2 of 2)"
    run.rows = [row for row in run.rows if row.impl == "xla"]
    run.rows[0].time_ms = 4000.0
    assert list(plots.plots(run)) == ["matmul.png"]
    assert "decode train 4.00 s 1.00 ms" in Drawn(run, "matmul").text


@pytest.mark.parametrize("measured", [True, False])
def test_a_row_whose_stand_in_failed_is_shown_as_failed_and_has_no_bar(measured):
    run = run_of(*shapes(3, measured))
    full = run.rows[3]
    small = Row(suite="matmul", case="small", impl="pallas", kind="pallas", status="wrong")
    run.rows.append(dataclasses.replace(small, stands_in_for=full.case))
    overview, bars = (Drawn(run, name) for name in plots.drawings(run))
    assert "1 row FAILED" in overview.text and "256x4096x4096 FAILED" in overview.text
    assert "pallas FAILED (wrong)" in bars.text and len(bars.colours) == 5


def test_a_suite_with_no_figures_names_its_failures():
    rows = [Row(suite="s", case=f"case {n}", impl="pallas", status="error") for n in range(40)]
    text = Drawn(run_of(rows), "s").text
    assert "40 rows FAILED case 0, pallas: error" in text and text.endswith("more")


def test_a_large_suite_states_its_caps_and_keeps_a_late_failure_in_the_overview():
    run = run_of(*shapes(300, True), card=H100)
    run.rows[-1].status = "timeout"
    names = list(plots.drawings(run))
    assert len(names) == 2 + plots.MAX_PAGES and names[-1] == "matmul.roofline"
    overview = Drawn(run, "matmul").text
    assert "16 of 300 cases" in overview and "38400x4096x4096 FAILED" in overview
    assert "1.00x" in overview and "3.98x" in overview
    assert "Only the first 16 pages are drawn" in Drawn(run, names[-2]).text
    assert Drawn(run, "matmul.roofline").title == "matmul: measured roofline"


def test_many_cases_are_summed_up_by_family_and_a_family_keeps_to_one_page():
    families = itertools.product(("softmax", "rms_norm", "layer_norm"), range(1, 7))
    run = run_of(*(case(f"{op}_bf16_8x{1024 * n}", True, flops=0) for op, n in families), card=H100)
    assert "18 cases, by family" in Drawn(run, "matmul").text
    page = Drawn(run, "matmul.measured-gbps-2")
    assert "All are rms norm bf16." in page.text and len(page.colours) == 12


def test_a_sweep_of_configs_has_a_heat_map_that_keeps_the_winner_and_the_failures():
    rows = case("bf16_64x64x64", False, ["xla"])
    for tile, stages in itertools.product(range(12), range(7)):
        fields = {"variant_of": "pallas", "overrides": {"tile": tile, "stages": stages}}
        speedup = 1 + tile + stages / 10
        rows += case(rows[0].case, False, [f"pallas {tile} {stages}"], speedup=speedup, **fields)
    rows[1].status = "wrong"
    text = Drawn(run_of(rows), "matmul.config").text
    assert "50 of 84 configs" in text and text.count("FAILED") == 2 and "79.4 µs" in text
    assert "tile=0 stages=1" in Drawn(run_of(rows), "matmul").text


def test_a_users_text_stays_text_and_fits():
    names = [f"$\\nope{{$ 名前\x1b\n{'x' * 200}{n}{'y' * 200}" for n in range(3)]
    impls = ["xla", "_$a_$" + "W" * 90]
    run = run_of(*(case(name, True, impls, suite="../$^$" + "s" * 200) for name in names))
    for name in plots.drawings(run):
        drawn = Drawn(run, name)
        assert "/" not in name and "measured" in drawn.title and "#3" in drawn.text


def test_labels_lose_only_the_words_that_all_share():
    shorten = plot_labels.shorten
    assert shorten(["f32 64x64x64 (tile 8)", "f32 64x64x640 (tile 8)"]) == (
        "f32 (tile 8)",
        ["64³", "64x64x640"],
    )
    assert shorten(["bf16_i8_1x2", "bf16_1x4"]) == ("", ["bf16_i8 1x2", "bf16 1x4"])
    assert shorten(["softmax", "softmax_backward"]) == ("", ["softmax", "softmax backward"])
    assert shorten(["a_b", "a b"]) == ("", ["a_b", "a b"])

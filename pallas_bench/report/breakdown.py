"""Where a row's predicted time goes: its kernels, their busy resources, and what warps wait for."""

from collections.abc import Iterator, Sequence

from pallas_bench.report import cells, extras
from pallas_bench.report.forecasts import ROOFLINE_ONLY, Forecast
from pallas_bench.report.table import Line, Table
from pallas_bench.results import Row, numbers
from pallas_bench.results.prediction import KernelPrediction, Stall

TENSOR_CORES = "tensor cores"
MAX_KERNELS, FEW_KERNELS = 24, 4  # Of one row. A whole model may have hundreds.
MAX_STALLS, MAX_RESOURCES = 3, 3
MAX_NAME, MAX_SOURCE = 36, 88
LEAST_SHARE = 0.05  # A resource or a stall with less of the time is left out.


def in_full(found: Sequence[Forecast]) -> list[Table]:
    return [_kernels(found, MAX_KERNELS), _stalls(found)]


def of_several_kernels(found: Sequence[Forecast]) -> Table:
    """Lists the longest kernels of each of our rows that has more than one Pallas kernel."""

    def has_several(one: Forecast) -> bool:
        return sum(kernel["kind"] == "pallas" for kernel in one.prediction.get("kernels", [])) > 1

    return _kernels([one for one in found if one.row.ours and has_several(one)], FEW_KERNELS)


def of_the_worst_row(found: Sequence[Forecast]) -> str:
    """Says in a few sentences where the time goes in the row that is furthest from its roofline."""
    rated = [x for x in found if x.row.ours and x.roofline_share and _with_stalls(x)]
    if not (worst := min(rated, key=lambda one: one.roofline_share or 0, default=None)):
        return ""
    kernel = _with_stalls(worst)[0]
    name = f"{worst.row.impl} on {worst.row.case}"
    name += f", in {_name(kernel)}" if len(worst.prediction["kernels"]) > 1 else ""
    stalls = "; ".join(
        f"{role} {numbers.percent(stall['share'])} on {stall['cause']}"
        + (f" ({cells.site(stall['site'])})" if stall["site"] else "")
        for role, (stall, *_) in _by_role(kernel).items()
    )
    said = f"Furthest from its roofline: {name}. Busy: {_busy(kernel)}. Most time: {stalls}."
    return extras.printable(f"{said} --mode=inspect shows this for every row.")


def _with_stalls(one: Forecast) -> list[KernelPrediction]:
    return [kernel for kernel in one.prediction.get("kernels", []) if kernel.get("stalls")]


def _kernels(found: Sequence[Forecast], most: int) -> Table:
    by_key = {one.row.key: one.prediction.get("kernels", []) for one in found}

    def lines(row: Row) -> Iterator[Line]:
        launched = by_key[row.key]
        for index, kernel in enumerate(launched[:most]):
            launches = f"{kernel['launches']:,} x " if kernel["launches"] > 1 else ""
            shown = [launches + _name(kernel), numbers.duration(kernel["time_ms"])]
            refused = extras.printable(kernel.get("refused", ""))
            shown += [ROOFLINE_ONLY if refused else extras.printable(kernel["limit"])]
            yield Line(["" if index else row.impl, *shown, _busy(kernel)], refused)
        if rest := launched[most:]:
            time = numbers.duration(sum(kernel["time_ms"] for kernel in rest))
            yield Line(["", f"and {len(rest):,} more", time, "", ""])

    return cells.table(
        "where the time goes, as predicted",
        ["kernel", ">time", "bound by", "busy"],
        [one.row for one in found if by_key[one.row.key]],
        lines,
        {"busy": "the share of the kernel's time that each resource works."},
        notes=False,
        on_cpu=False,
    )


def _name(kernel: KernelPrediction) -> str:
    name = extras.printable(kernel["name"])
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 3]}..."


def _busy(kernel: KernelPrediction) -> str:
    """Lists the tensor cores if the kernel uses them, what binds, and the busiest of the rest."""
    busy = kernel.get("busy", {})
    names = sorted(
        busy, key=lambda name: (name != TENSOR_CORES, name != kernel["limit"], -busy[name])
    )
    used = [name for name in names if busy[name] > (0 if name == TENSOR_CORES else LEAST_SHARE)]
    shares = (f"{name} {numbers.percent(busy[name])}" for name in used[:MAX_RESOURCES])
    return extras.printable(", ".join(shares))


def _by_role(kernel: KernelPrediction) -> dict[str, list[Stall]]:
    """Returns each role's stalls, with the largest first."""
    roles: dict[str, list[Stall]] = {}
    for stall in kernel.get("stalls", []):
        roles.setdefault(stall["role"], []).append(stall)
    return {role: sorted(own, key=lambda stall: -stall["share"]) for role, own in roles.items()}


def _stalls(found: Sequence[Forecast]) -> Table:
    groups = []
    for one in found:
        simulated = _with_stalls(one)
        for kernel in simulated[:FEW_KERNELS]:
            heading = f"{one.row.impl} on {one.row.case}"
            heading += f": {_name(kernel)}" if len(simulated) > 1 else ""
            groups.append((heading, list(_stall_lines(kernel))))
    legend = {"its time": "the share of that role's time. Shares under 5% are left out."}
    columns = ["role", ">its time", "goes to", "line"]
    return Table("what each warp role waits for, as predicted", columns, groups, legend=legend)


def _stall_lines(kernel: KernelPrediction) -> Iterator[Line]:
    for role, (largest, *others) in _by_role(kernel).items():
        shown = [largest, *(stall for stall in others if stall["share"] >= LEAST_SHARE)]
        for index, stall in enumerate(shown[:MAX_STALLS]):
            texts = ["" if index else role, numbers.percent(stall["share"]), stall["cause"]]
            source = extras.printable(stall["source"][:MAX_SOURCE])
            yield Line([*map(extras.printable, texts), cells.site(stall["site"])], source)

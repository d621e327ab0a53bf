"""Fits the predictions to published times, and writes their errors into docs/predictions.md.

Usage: python benchmarks/fit_predictions.py [--only=xla|simulator|defaults] FOLDER

The times come from the installed tokamax and aiconfigurator-core; docs/predictions.md has the
command that installs them. FOLDER keeps the compiled kernels, so that a second run is quicker.
Delete FOLDER/points/traces after a change to how kernels are traced. The simulator's fit makes one
step from the stored constants, so run it twice after a large change.
"""

import pathlib
import re
from collections.abc import Callable

from absl import app, flags
from published import cost_fit, library_fit, simulator_fit, tokamax_times

from pallas_kernels.files import write_atomically

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "predictions.md"


def _fit_simulator(folder: pathlib.Path) -> str:
    tokamax_times.collect(folder / "points")
    return simulator_fit.fit(folder / "points")


# In this order, since each fit uses the ones before it. Each returns its errors in Markdown.
FITS: dict[str, Callable[[pathlib.Path], str]] = {
    "xla": lambda folder: library_fit.fit(),
    "simulator": _fit_simulator,
    "defaults": lambda folder: cost_fit.fit(folder / "plans"),
}
ONLY = flags.DEFINE_multi_enum("only", list(FITS), list(FITS), "A fit to run. Repeat it for more.")


def write_tables(name: str, tables: str) -> None:
    """Replaces what stands between a fit's two markers on the page."""
    between = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", re.DOTALL)
    before, after = between.split(PAGE.read_text(encoding="utf-8"))
    write_atomically(PAGE, f"{before}{tables.strip()}\n{after}")


def main(arguments: list[str]) -> None:
    if len(arguments) != 2:
        raise app.UsageError("name one folder for the compiled kernels")
    for name, fit in FITS.items():
        if name in ONLY.value:
            write_tables(name, tables := fit(pathlib.Path(arguments[1])))
            print(tables)


if __name__ == "__main__":
    app.run(main)

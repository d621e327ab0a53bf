"""A pytest plugin that runs the Pallas GPU kernels of a test suite in the emulator.

pytest loads it wherever this package is installed. So it imports JAX and the emulator only inside
the functions that run once emulation has been asked for. docs/pytest.md is its manual.
"""

import contextlib
import dataclasses
import traceback
import warnings
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest
from _pytest.runner import runtestprotocol

if TYPE_CHECKING:
    from pallas_bench.emulator.context import Emulation

NAME = "pallas_emulate"  # Of the marker and of the fixture.
LAUNCHES = "pallas_launches"  # The property of a test's reports that counts its launches.
MAX_REPORTS = 3  # For one test that catches an error and goes on.


@dataclasses.dataclass
class _Test:
    """The emulation of one test, from the start of its setup to the end of its teardown."""

    seeds: list[int]
    seed: int
    stack: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    emulation: "Emulation | None" = None


_TEST = pytest.StashKey[_Test]()
_RUNNING = pytest.StashKey[pytest.Item]()  # The emulated test that was set up last.
_WARNED_OF = pytest.StashKey[set[str]]()  # The known patterns of JAX's and Triton's seen so far.


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("pallas", "running Pallas GPU kernels on a CPU")
    group.addoption(
        "--pallas-emulate",
        metavar="CARD",
        help="Run every test as if on this card, such as h100, a100 or b200.",
    )
    group.addoption(
        "--pallas-seeds",
        metavar="SEEDS",
        help="Run each test that launches a kernel under these schedules, such as 3 or 0,3 or 0-5. "
        "The default is 0, and six consecutive seeds cover every kind of schedule.",
    )
    group.addoption(
        "--pallas-warn",
        action="append",
        default=[],
        metavar="WAIVER",
        help="Only warn of a kind of hazard or of one site, such as fence or kernels.py:27. "
        "It may be repeated.",
    )
    group.addoption(
        "--pallas-max-instructions",
        type=float,
        metavar="COUNT",
        help="Fail a test if one launch runs more warp instructions than this.",
    )
    group.addoption(
        "--pallas-unsupported",
        choices=("fail", "skip"),
        default="fail",
        help="What becomes of a test whose kernel the emulator refuses. The default is fail.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{NAME}(card, seeds, warn, max_instructions): run this test's GPU kernels on the CPU",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Makes JAX's devices pose as the card, after conftest.py has had its say about JAX."""
    config = session.config
    if config.option.pallas_emulate is None:
        return
    import jax

    from pallas_bench.emulator import devices

    card = _configured(config).card
    jax.config.update("jax_platforms", "cpu")
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(devices.posing_as(card))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Emulates the kernels that a test file launches while it is imported."""
    if collector.config.option.pallas_emulate is None or not isinstance(collector, pytest.Module):
        return (yield)
    with _posing_and_diverting(_configured(collector.config), collector) as emulation:
        report = yield
    if errors := _take_errors(emulation):
        report.outcome, report.longrepr = "failed", _described(errors)
    return report


def pytest_report_header(config: pytest.Config) -> str | None:
    card = config.option.pallas_emulate
    return card and f"pallas: kernels for the {card} are emulated on the CPU"


@pytest.fixture(name=NAME)
def pallas_emulate(request: pytest.FixtureRequest) -> "Emulation":
    """Emulates the test's Pallas GPU kernels, and gives their launches, counters and hazards."""
    if _TEST not in request.node.stash:
        pytest.fail(f"name {NAME} among the arguments of the test or of a fixture", pytrace=False)
    return request.node.stash[_TEST].emulation


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Runs a test once for each of several seeds, and reports the first run that did not pass.

    Seeds cannot be parameters, since pytest does not parametrize the methods of unittest classes.
    """
    if not _is_emulated(item):
        return None
    try:
        seeds = _settings(item.config, item)["seeds"]
    except (TypeError, ValueError):
        seeds = [0]  # The test's setup reports the mistake.
    test = item.stash[_TEST] = _Test(seeds, seeds[0])
    if len(seeds) == 1:
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for test.seed in seeds:
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        launched = dict(reports[-1].user_properties).get(LAUNCHES)
        if not (launched and all(report.passed for report in reports)):
            break
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Starts the emulation. pytest calls this after its skip marks, and before any fixture."""
    if not (test := item.stash.get(_TEST, None)):
        return
    try:
        emulation = _configured(item.config, item)
    except pytest.UsageError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    emulation.seed = test.seed
    test.emulation = test.stack.enter_context(_posing_and_diverting(emulation, item))
    item.config.stash[_RUNNING] = item


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: Any, request: pytest.FixtureRequest
) -> Generator[None, Any, Any]:
    """Sets up a module's or a session's fixture again for each seed, if it launches a kernel."""
    item = request.config.stash.get(_RUNNING, None)
    if not (item and (emulation := (test := item.stash[_TEST]).emulation)):
        return (yield)
    launches = emulation.launches
    value = yield
    if (
        fixturedef.scope != "function"
        and emulation.launches > launches
        and test.seed != test.seeds[-1]
    ):
        item.addfinalizer(lambda: fixturedef.finish(request))
    return value


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None]:
    test = item.stash.get(_TEST, None)
    if test and not test.emulation and item.config.option.pallas_emulate is not None:
        # A skipped test had no setup, but it may be the one to tear down a wider fixture.
        emulation = _configured(item.config)
        test.emulation = test.stack.enter_context(_posing_and_diverting(emulation, item))
    with test.stack if test else contextlib.nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Puts what the emulator found in place of the outcome, whether or not the test caught it."""
    if not ((test := item.stash.get(_TEST, None)) and (emulation := test.emulation)):
        return (yield)
    if (errors := _take_errors(emulation)) and not call.excinfo:
        with pytest.raises(BaseException) as call.excinfo:  # An `xfail` mark looks for it there.
            raise errors[0]
    if not errors and call.when == "setup" and call.excinfo and _is_report(call.excinfo.value):
        errors = [call.excinfo.value]  # pytest repeats the error of a fixture that tests share.
    report = yield
    report.user_properties.append((LAUNCHES, emulation.launches))
    if call.when == "teardown":
        test.emulation = None  # It holds the results of the last launch.
    how_it_ran = f"The card was {emulation.card.name}, and the seed was {emulation.seed}."
    if not errors:
        if report.failed and len(test.seeds) > 1:
            report.sections.append(("pallas", how_it_ran))
    elif hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "skipped", _described(errors)
    elif item.config.option.pallas_unsupported == "skip" and _are_refusals(errors):
        path, line, _ = item.reportinfo()
        report.outcome = "skipped"
        report.longrepr = str(path), (line or 0) + 1, _described(errors)
    else:
        report.outcome, report.longrepr = "failed", f"{_described(errors)}\n{how_it_ran}"
    return report


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Ends the emulation of a test that was interrupted, and so had no teardown."""
    for item in getattr(session, "items", ()):
        if test := item.stash.get(_TEST, None):
            test.stack.close()


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Says how many tests launched a kernel, since a suite may have taken a path that has none."""
    reports = [report for some in terminalreporter.stats.values() for report in some]
    ends = [report for report in reports if getattr(report, "when", None) == "teardown"]
    counts = [count for end in ends for name, count in end.user_properties if name == LAUNCHES]
    if counts:
        launching = sum(count > 0 for count in counts)
        terminalreporter.write_line(
            f"pallas: {launching} of {len(counts)} emulated tests launched a kernel"
        )


def _is_emulated(item: pytest.Item) -> bool:
    if item.config.option.pallas_emulate is not None:
        return True
    return bool(item.get_closest_marker(NAME)) or NAME in getattr(item, "fixturenames", ())


def _settings(config: pytest.Config, item: pytest.Item | None = None) -> dict[str, Any]:
    """Returns the command line's settings, overridden by a test's markers. Waivers add up."""
    option = config.option
    settings = {
        "card": "h100" if option.pallas_emulate is None else option.pallas_emulate,
        "seeds": "0" if option.pallas_seeds is None else option.pallas_seeds,
    }
    if option.pallas_max_instructions is not None:
        settings["max_instructions"] = option.pallas_max_instructions
    waivers = list(option.pallas_warn)
    for marker in reversed(list(item.iter_markers(NAME))) if item else ():
        given = dict(zip(["card"], marker.args, strict=False), **marker.kwargs)
        if len(marker.args) > 1 or not set(given) <= {"card", "seeds", "warn", "max_instructions"}:
            raise TypeError(
                "the marker takes a card, and the keywords seeds, warn and max_instructions"
            )
        warn = given.pop("warn", ())
        waivers += [warn] if isinstance(warn, str) else warn
        settings |= given
    return settings | {"seeds": _seeds(settings["seeds"]), "warn": waivers}


def _seeds(given: Any) -> list[int]:
    """Reads seeds from a collection of integers, or from text such as "0,3" or "0-5"."""
    seeds: list[int] = []
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(given, str):
            spans = [part.split("-", 1) for part in given.split(",")]
            ranges = [range(int(span[0]), int(span[-1]) + 1) for span in spans]
            seeds = [seed for one in ranges for seed in one] if all(ranges) else []
        else:
            seeds = list(given)
    if not seeds or not all(isinstance(seed, int) for seed in seeds):
        example = "3 or 0,3 or 0-5" if isinstance(given, str) else "[3] or range(6)"
        raise ValueError(f"seeds must look like {example}, not {given!r}")
    return seeds


def _configured(config: pytest.Config, item: pytest.Item | None = None) -> "Emulation":
    """Returns an emulation with the first of the seeds, or raises pytest's error for bad usage."""
    from pallas_bench.emulator import context
    from pallas_bench.errors import Unsupported

    try:
        settings = _settings(config, item)
        emulation = context.configured(seed=settings.pop("seeds")[0], **settings)
        context.require_compiler()
    except (TypeError, ValueError, Unsupported) as error:
        raise pytest.UsageError(f"{NAME if item else 'the --pallas options'}: {error}") from None
    return emulation


@contextlib.contextmanager
def _posing_and_diverting(
    emulation: "Emulation", node: pytest.Item | pytest.Module
) -> Iterator["Emulation"]:
    from pallas_bench.emulator import context, devices

    try:
        with context.diverting(emulation), devices.posing_as(emulation.card):
            yield emulation
    finally:
        _warn(emulation, node)


def _warn(emulation: "Emulation", node: pytest.Item | pytest.Module) -> None:
    """Hands pytest the hazards that only warn, so that no filter can make errors of them."""
    warned_of = node.config.stash.setdefault(_WARNED_OF, set())
    for hazard in emulation.waivers.found.values():
        if (subject := hazard.known or f"{node.nodeid} {hazard.site}") in warned_of:
            continue
        warned_of.add(subject)
        message = warnings.WarningMessage(str(hazard), RuntimeWarning, str(node.path), 0)
        when = "runtest" if isinstance(node, pytest.Item) else "collect"
        node.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "when": when,
                "nodeid": node.nodeid,
                "location": None,
            }
        )


def _take_errors(emulation: "Emulation") -> list[BaseException]:
    """Removes and returns what has stopped or refused a launch. It raises a Ctrl-C again."""
    errors = [*emulation.failures, *emulation.refusals]
    emulation.failures, emulation.refusals = [], []
    for error in errors:
        if isinstance(error, KeyboardInterrupt):
            raise error
    return errors


def _is_report(error: BaseException) -> bool:
    from pallas_bench.emulator.grid import TooMuchWork
    from pallas_bench.emulator.hazards import Hazard, NotEmulated

    return isinstance(error, Hazard | NotEmulated | TooMuchWork)


def _are_refusals(errors: list[BaseException]) -> bool:
    from pallas_bench.errors import Unsupported

    return all(isinstance(error, Unsupported) for error in errors)


def _described(errors: list[BaseException]) -> str:
    """Returns the reports of the first few different errors."""
    from pallas_bench.emulator.grid import TooMuchWork
    from pallas_bench.emulator.hazards import Hazard
    from pallas_bench.errors import Unsupported

    def describe(error: BaseException) -> str:
        if isinstance(error, Hazard):
            return f"Hazard: {error}"
        if isinstance(error, TooMuchWork):
            return f"Cut short: {error}.\n--pallas-max-instructions raises the limit."
        if isinstance(error, Unsupported):
            return f"Not emulated: {error}.\n--pallas-unsupported=skip skips such tests."
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-3))
        return f"The launch was stopped by {error!r}, at:\n{frames.rstrip()}"

    return "\n".join(list(dict.fromkeys(map(describe, errors)))[:MAX_REPORTS])

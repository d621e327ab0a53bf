"""A worker's "compile" action: build rows for their card at full size and read their code."""

import pathlib
import time

import jax

from pallas_bench.codegen import compiler, launches, machine_code
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.launch import check_sizes
from pallas_bench.results import Row, store
from pallas_bench.worker import binding, measuring, verifying
from pallas_kernels.hardware import Card

NO_SASS = "nvdisasm was not found, so the SASS was not scanned for overwritten wgmma registers"


def compile_row(job: binding.Job) -> None:
    impl, row, card, fn = job.impl, job.row, job.card, binding.bind(job)
    if impl.missing or not compiler.available():
        raise binding.Skipped(impl.missing or compiler.INSTALL_HINT)
    args = jax.eval_shape(impl.prepare, *job.case.inputs) if impl.prepare else job.case.inputs
    start = time.perf_counter()
    program = compiler.compile_for(card, fn, *args, donate=impl.carry)
    row.status, row.compile_s = "compiled", time.perf_counter() - start
    if job.options.mode == "inspect":
        _save(job.task.folder, row, program)
    if impl.kind == "pallas" and not program.kernels:
        raise binding.NoKernel
    row.code = machine_code.summary(card, program.kernels, program.smem_bytes)
    row.code |= launches.count(program.hlo)._asdict()
    if not all(kernel.has_sass for kernel in program.kernels):
        if job.options.mode == "inspect":
            raise machine_code.DumpError(NO_SASS)
        row.warn(NO_SASS)
    if problem := _full_size_error(program, card):
        row.status, row.message = "error", problem
    for check in job.task.checks_of(row):
        if not row.failed:
            _emulate(row, binding.Job(check, job.full_case, check.rows[0], job.tell))


def _full_size_error(program: compiler.Program, card: Card) -> str | None:
    """Finds the faults that the compiler accepts, and that a stand-in's code may not have."""
    if program.smem_bytes > (limit := card.arch.dynamic_smem_bytes):
        asked = f"a launch asks for {program.smem_bytes:,} bytes of shared memory"
        return f"{asked}, and {card.name} allows {limit:,}"
    for kernel in program.kernels:
        try:
            if kernel.geometry:
                check_sizes(kernel.geometry.grid, kernel.geometry.block)
        except Hazard as hazard:
            return f"in {kernel.name}, {hazard.detail}"
        if kernel.has_sass and (count := kernel.overwritten_registers):
            return (
                f"in the machine code of {kernel.name}, {count} instructions overwrite registers "
                "that a running wgmma reads; wait for it (`wgmma_wait`) before making its next "
                "left operand"
            )
    return None


def _emulate(row: Row, check: binding.Job) -> None:
    """Runs one check of a compiled row, and adds what it finds to that row.

    The check runs the row's stand-in, the row itself, or a sample of its blocks. The row keeps the
    counters of its first check.
    """
    if check.task.action == "verify":
        with check.running():
            verifying.verify(check)
    else:
        measuring.measure([check])
    found = check.row
    if not row.counters:
        row.counters, row.counted_on, row.sampled = found.counters, found.counted_on, found.sampled
        row.least_bytes, row.costliest = found.least_bytes, found.costliest
    row.take_warnings(found)
    if found.failed:
        row.status, row.message = found.status, f"on {found.shape}, {found.message}"
        row.why_unchecked = None
    elif not row.checked_on and found.status == "ok":
        row.checked_on, row.coverage = found.checked_on, found.coverage
        row.rel_error = found.rel_error
        row.message = row.why_unchecked = None
    elif not row.checked_on:
        row.mark_unchecked(found.message)


def _save(run_folder: pathlib.Path, row: Row, program: compiler.Program) -> None:
    folder = run_folder / "code" / store.file_name(row.suite) / store.file_name(row.case)
    folder.mkdir(parents=True, exist_ok=True)
    name = store.file_name(row.impl)
    (folder / f"{name}.hlo").write_text(program.hlo, encoding="utf-8")
    for index, kernel in enumerate(program.kernels):
        stem = f"{name}.{index}" if len(program.kernels) > 1 else name
        for suffix in ("ptx", "ptxas", "sass"):
            (folder / f"{stem}.{suffix}").write_text(getattr(kernel, suffix), encoding="utf-8")

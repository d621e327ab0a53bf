"""A worker's "compile" action: build rows at full size, read their code and predict their times."""

import functools
import hashlib
import pathlib
import re
import time
from collections.abc import Callable
from typing import Any

from pallas_bench.codegen import compiler, launches, machine_code
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.launch import check_sizes
from pallas_bench.results import Row, store
from pallas_bench.worker import binding, measuring, predicting, verifying
from pallas_kernels.hardware import Card

NO_SASS = "nvdisasm was not found, so the SASS was not scanned for overwritten wgmma registers"
_TYPE_AND_OPCODE = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*? [a-z][\w-]*)\(", re.MULTILINE)


def compile_row(job: binding.Job) -> None:
    impl, row, fn = job.impl, job.row, binding.bind(job)
    if impl.missing or not compiler.available():
        raise binding.Skipped(impl.missing or compiler.INSTALL_HINT)
    if impl.kind != "pallas":
        # A baseline is compiled only to be read and predicted, so a failure to compile is no fault.
        row.status, row.message = "skipped", f"it could not be compiled for {job.card.name}"
        predicting.predict_row(job, functools.partial(_build, job, fn))
        return
    program = _build(job, fn)
    for check in job.task.checks_of(row):
        if not row.failed:
            _emulate(row, binding.Job(check, job.full_case, check.rows[0], job.tell))
    if not row.failed:
        predicting.predict_row(job, lambda: program, len(program.kernels))


def _build(job: binding.Job, fn: Callable[..., Any]) -> compiler.Program:
    """Compiles a row for its card, and records in the row what its code shows."""
    impl, row, card = job.impl, job.row, job.card
    start = time.perf_counter()
    program = compiler.compile_for(card, fn, *job.argument_shapes, donate=impl.carry)
    row.status, row.message, row.compile_s = "compiled", None, time.perf_counter() - start
    if job.options.mode == "inspect":
        _save(job.task.folder, row, program)
    if impl.kind == "pallas" and not program.kernels:
        raise binding.NoKernel
    row.code = machine_code.summary(card, program.kernels, program.smem_bytes)
    row.code |= launches.count(program.hlo)._asdict()
    if all(kernel.has_sass for kernel in program.kernels):
        row.program_hash = _hash(program)
    elif job.options.mode == "inspect":
        raise machine_code.DumpError(NO_SASS)
    else:
        row.warn(NO_SASS)
    if problem := _full_size_error(program, card):
        row.status, row.message = "error", problem
    return program


def _hash(program: compiler.Program) -> str:
    """Hashes the kernels' instructions and launches, and XLA's ops. Source lines are left out."""
    kernels = [(kernel.instructions, kernel.geometry) for kernel in program.kernels]
    ops = _TYPE_AND_OPCODE.findall(program.hlo)
    return hashlib.sha256(repr((kernels, ops)).encode()).hexdigest()[:16]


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

    The check runs the row's stand-in, the row itself, or a sample of its blocks.
    """
    if check.task.action == "verify":
        with check.running():
            verifying.verify(check)
    else:
        measuring.measure([check])
    row.take_check(check.row)
    if check.row.counters:
        row.take_counts(check.row)


def _save(run_folder: pathlib.Path, row: Row, program: compiler.Program) -> None:
    folder = run_folder / "code" / store.file_name(row.suite) / store.file_name(row.case)
    folder.mkdir(parents=True, exist_ok=True)
    name = store.file_name(row.impl)
    (folder / f"{name}.hlo").write_text(program.hlo, encoding="utf-8")
    for index, kernel in enumerate(program.kernels):
        stem = f"{name}.{index}" if len(program.kernels) > 1 else name
        for suffix in ("ptx", "ptxas", "sass"):
            (folder / f"{stem}.{suffix}").write_text(getattr(kernel, suffix), encoding="utf-8")

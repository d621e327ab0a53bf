"""A worker's "compile" action: build rows for their card at full size and read their code."""

import pathlib
import time

import jax

from pallas_bench.codegen import compiler, launches, machine_code
from pallas_bench.results import Row, store
from pallas_bench.worker import binding, measuring, verifying


def compile_row(job: binding.Job) -> None:
    impl, row, card, fn = job.impl, job.row, job.variant.card, binding.bind(job)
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
    # The compiler does not hold a launch to the card's limit.
    if program.smem_bytes > (limit := card.arch.dynamic_smem_bytes):
        asked = f"a launch asks for {program.smem_bytes:,} bytes of shared memory"
        row.status, row.message = "error", f"{asked}, and {card.name} allows {limit:,}"
    elif job.variant.counted:
        _count(job, binding.Job(job.task, job.full_case, job.variant.counted, job.announce))


def _count(job: binding.Job, small: binding.Job) -> None:
    """Gives a row the counters of its stand-in, of itself if it is small, or of a sample."""
    if small.variant.sampled:
        with small.running():
            verifying.verify(small)
    else:
        measuring.measure([small])
    row, found = job.row, small.row
    row.counters, row.counted_on = found.counters, found.counted_on
    row.least_bytes, row.costliest = found.least_bytes, found.costliest
    row.warnings += found.warnings
    if found.failed:
        row.status, row.message = found.status, f"on {found.shape}, {found.message}"


def _save(run_folder: pathlib.Path, row: Row, program: compiler.Program) -> None:
    folder = run_folder / "code" / store.file_name(row.suite) / store.file_name(row.case)
    folder.mkdir(parents=True, exist_ok=True)
    name = store.file_name(row.impl)
    (folder / f"{name}.hlo").write_text(program.hlo, encoding="utf-8")
    for index, kernel in enumerate(program.kernels):
        stem = f"{name}.{index}" if len(program.kernels) > 1 else name
        for suffix in ("ptx", "ptxas", "sass"):
            (folder / f"{stem}.{suffix}").write_text(getattr(kernel, suffix), encoding="utf-8")

"""Checks each kernel of a whole model without a card, under the config that it has at full size.

A model's stand-in shows that its layers fit together, but its small kernels choose other configs.
"""

from pallas_bench.case import Case, stand_in_of
from pallas_bench.results import Row
from pallas_bench.worker import binding, checking


def check(job: binding.Job) -> None:
    # It imports the suites of every op, which other tasks can do without.
    from pallas_bench.suites.model_kernels.cases import case_for, problems_of

    if job.impl.missing:
        raise binding.Skipped(job.impl.missing)
    row, problems = job.row, problems_of(job.case, job.impl)
    if not problems:
        raise binding.Skipped("none of its kernels chooses its config by size")
    row.checked_on = row.device = "emulator"
    row.checked_size = "stand_in"
    for problem in problems:
        case = case_for(problem, job.card)
        if not case:
            row.doubt(
                f"{checking.PROVES_NOTHING} about {problem.key}, for which no suite has a case"
            )
            continue
        found = _check_one(job, case)
        if found.failed:
            row.status, row.message = found.status, f"{case.name} on {found.shape}: {found.message}"
            return
        if found.status != "ok":
            row.doubt(f"{checking.PROVES_NOTHING} about {case.name}: {found.message}")
        row.take_warnings(found, suffix=f" ({case.name})")
    row.coverage = {"kernels": len(problems)}


def _check_one(model: binding.Job, case: Case) -> Row:
    small = stand_in_of(case) or case
    row = Row(
        suite=model.row.suite,
        case=small.name,
        impl="pallas",
        kind="pallas",
        shape=small.shape,
        stands_in_for=case.name,
        interpreted=True,
    )
    # A crash is blamed on the model's row, which is the only one that the parent knows.
    job = binding.Job(model.task, case, row, lambda _: model.begin())
    with job.running():
        checking.check(job)
    return job.row

"""Finds the device, and opens the pool of workers that run on it."""

import pathlib

from pallas_bench.errors import UsageError
from pallas_bench.execute import environment
from pallas_bench.execute.cluster import ClusterPool
from pallas_bench.execute.data_parallel import SharedPool
from pallas_bench.execute.worker import Pool, Stop, Worker, WorkerFailure
from pallas_bench.measure import device
from pallas_bench.measure.device import Device
from pallas_bench.options import Options
from pallas_bench.report.progress import Progress

INSTALL_CUDA = (
    'install its CUDA support: `uv run --extra cuda ...` or `pip install ".[cuda]"` '
    "(for drivers older than 580: `uv run --exact --no-group inspect --extra cuda12 ...`)"
)


def open_pool(
    options: Options, log: pathlib.Path, progress: Progress
) -> tuple[Pool | ClusterPool, Device]:
    """Opens the device that `--device` asks for. With "auto", it falls back to the CPU."""

    def worker(on_cpu: bool, gpu: str | None = None) -> Worker:
        return Worker(environment.device_worker(options, on_cpu, gpu), log, Stop())

    # Inspecting runs nothing on a device, and opens one only to learn which card it is.
    card_is_known = options.card != "auto" or not device.nvidia_present()
    if options.mode == "inspect" and options.device != "gpu" and card_is_known:
        return Pool([worker(on_cpu=True)]), device.host()
    if options.scheduler:
        return (pool := ClusterPool(options)), pool.device
    cause = ""
    if options.device != "cpu":
        try:
            found = (first := worker(on_cpu=False)).device()
            if found.capability and found.indices != (0,):
                first.close()  # It has every card open.
                names = [environment.card_name(index) for index in found.indices]
                each = [worker(False, name) for name in names]
                return _pool_on(found, each, worker(False, ",".join(names)))
            # This worker has the settings for timing on a CPU only if a CPU was expected.
            as_launched = environment.expects_cpu() and not options.time_interpreted
            usable = options.device == "auto" and (found.platform != "cpu" or as_launched)
            if found.platform == "gpu" or usable:
                return _pool_on(found, [first], first)
            first.close()
            cause = "" if found.platform == "cpu" else f" (only {found.kind})"
        except WorkerFailure as failure:
            cause = f" ({failure.message})"
        if options.device == "gpu":
            advice = INSTALL_CUDA if device.nvidia_present() else "it sees no NVIDIA card either"
            raise UsageError(f"--device=gpu, but JAX found no GPU{cause}; {advice}")
        if device.nvidia_present():
            progress.warn(
                f"THIS MACHINE HAS AN NVIDIA CARD THAT JAX IS NOT USING{cause}. Everything below "
                f"runs on the CPU. Unless you meant that, {INSTALL_CUDA}."
            )
    try:
        first = worker(on_cpu=True)
        return _pool_on(first.device(), [first], first)
    except WorkerFailure as failure:
        raise UsageError(f"JAX could not start: {failure.message}") from None


def _pool_on(found: Device, each: list[Worker], all_devices: Worker) -> tuple[Pool, Device]:
    for worker in (*each, all_devices):
        worker.expected = found
    return SharedPool(each, all_devices), found

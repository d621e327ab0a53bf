"""Time and memory for 100 and 1,000 cases, reports included: `python benchmarks/many_cases.py`."""

import os
import pathlib
import subprocess
import sys
import tempfile
import time

CASES = """
import jax
import pallas_bench as pb

x = jax.ShapeDtypeStruct((64, 64), "float32")
CASES = [
    pb.Case(f"scale {{i}}", [x], [pb.Impl("xla", lambda x, i=i: x * i)], flops=x.size)
    for i in range(1, {count} + 1)
]
"""


def main() -> None:
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            file = pathlib.Path(folder, "many.py")
            file.write_text(CASES.format(count=count))
            flags = [f"--cases={file}", f"--logdir={folder}", "--benchmark_repetitions=3"]
            command = [sys.executable, "-m", "pallas_bench.main", *flags]
            start = time.perf_counter()
            run = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(run.pid, 0)
            seconds, mebibytes = time.perf_counter() - start, usage.ru_maxrss / 1024
            print(f"{count} cases: status {status}, {seconds:.0f} s, {mebibytes:.0f} MiB")


if __name__ == "__main__":
    main()

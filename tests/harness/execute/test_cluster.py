"""A real Dask cluster on the loopback address."""

import os
import signal
import socket
import subprocess
import time

import pytest

from pallas_bench import main
from pallas_bench.errors import UsageError
from pallas_bench.execute import cluster
from support import PLANTED, Finished, command, environment

distributed = pytest.importorskip("distributed")


@pytest.mark.slow
@pytest.mark.weekly
def test_a_worker_that_is_killed_loses_and_doubles_no_row(tmp_path):
    settings = {"CASE_COUNT": "8", "MARKER": str(tmp_path / "ran")}
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        env=settings,
    ) as local:
        argv = command(
            f"--cases={PLANTED / 'sleepers.py'}",
            f"--scheduler={local.scheduler_address}",
            f"--logdir={tmp_path}",
            "--device=cpu",
            "--benchmark_repetitions=30",
        )
        with subprocess.Popen(argv, env=environment(**settings), stdout=subprocess.DEVNULL) as run:
            # A marker names the Dask worker whose case is running.
            while not (markers := list(tmp_path.glob("ran.*"))) and run.poll() is None:
                time.sleep(0.01)
            os.kill(int(markers[0].suffix[1:]), signal.SIGKILL)
            assert run.wait(300) == 0
    rows = Finished(0, "", "", tmp_path).rows
    expected = [(f"case {index}", impl) for index in range(8) for impl in ("xla", "mine")]
    assert [(row["case"], row["impl"]) for row in rows] == expected
    assert all(row["speedup"] and row["host"] == os.uname().nodename for row in rows)
    assert len(list(tmp_path.glob("ran.*"))) > 1


def test_a_scheduler_that_does_not_answer_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    with socket.socket() as ours:  # Bound and not listening, so nothing else can be there.
        ours.bind(("127.0.0.1", 0))
        address = f"--scheduler=tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(UsageError, match="cannot reach --scheduler"):
            main.main(["--suite=sweep", "--shapes=8x8x8", address, f"--logdir={tmp_path}"])

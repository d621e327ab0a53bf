"""Runs a child process so that nothing of it outlives us, and so nothing is left holding a card."""

import contextlib
import os
import pathlib
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

# The watchdog is a shell that leads the child's process group. It waits for the end of its input,
# which comes however this process dies. It then removes the child's temporary folder and kills the
# group. The child could not do that itself while it is stuck inside a C call.
WATCHDOG = ["/bin/sh", "-c", 'read line; rm -rf "$0"; kill -KILL 0']


class SupervisedProcess(subprocess.Popen[bytes]):
    """A child with its own process group and temporary folder, whose output goes to a log.

    Having its own group also keeps Ctrl-C from the child, so that the parent decides what ends.
    """

    def __init__(
        self,
        command: Sequence[str],
        log: pathlib.Path,
        variables: Mapping[str, str],
        *,
        cwd: pathlib.Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Starts `command` with `variables` added to our environment. It appends to `log`."""
        # The child usually ends by being killed, so it cannot remove its own temporary files.
        self._scratch = tempfile.mkdtemp(prefix="pallas_bench_")
        self._watchdog = subprocess.Popen(
            [*WATCHDOG, self._scratch], stdin=subprocess.PIPE, process_group=0
        )
        try:
            with open(log, "ab") as output:
                super().__init__(
                    command,
                    cwd=cwd,
                    env={**os.environ, **variables, "TMPDIR": self._scratch},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=pass_fds,
                    process_group=self._watchdog.pid,
                )
        except BaseException:
            self._watchdog.communicate()  # This closes its input, so it cleans up and ends.
            raise

    def stop(self, *, grace_seconds: float = 0, wait_seconds: float = 30) -> None:
        """Kills the child and its descendants, and removes its temporary folder.

        Args:
          grace_seconds: If not 0, the child first gets SIGTERM and this long to save its work.
          wait_seconds: How long to wait for it to go. A hung driver call outlives SIGKILL.
        """
        # Descendants may have left the group, and they can be traced only while the child lives.
        descendants = self._descendants()
        if grace_seconds:
            self.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wait(grace_seconds)
            descendants |= self._descendants()
        whole_group = -self._watchdog.pid
        for target in (whole_group, *descendants):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(target, signal.SIGKILL)
        self._watchdog.communicate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(wait_seconds)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _descendants(self) -> set[int]:
        """Returns the ids of the living child's descendants. Only Linux has the `/proc` to ask."""
        if self.poll() is not None:
            return set()
        parents = {}
        for stat in pathlib.Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                # The line reads "pid (name) state parent ...", and the name may hold anything.
                after_name = stat.read_bytes().rpartition(b")")[2]
                parents[int(stat.parent.name)] = int(after_name.split()[1])
        found: set[int] = set()
        generation = {self.pid}
        while generation:
            generation = {pid for pid, parent in parents.items() if parent in generation} - found
            found |= generation
        return found

"""docs/tutorial.md, run as it is written."""

import os
import re
import subprocess
import sys

import pytest

from support import ROOT, environment


@pytest.mark.compiles
@pytest.mark.slow
def test_each_command_exits_and_prints_as_the_page_says(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    variables = environment(
        PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        PYTEST_ADDOPTS="-p pallas_bench.pytest_plugin",  # The package may be only on the path.
    )
    printed, commands, files = "", [], iter(["swiglu.py", "test_swiglu.py"])
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "python":
            (tmp_path / next(files)).write_text(block)
        for line in block.splitlines() if language == "sh" else ():
            done = subprocess.run(
                line, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True
            )
            status = int(line.partition("# exits ")[2] or 0)
            assert done.returncode == status, line + done.stdout + done.stderr
            printed, commands = words(done.stdout), [*commands, line]
        for line in block.splitlines() if language == "text" else ():
            assert words(line) in printed
    assert len(commands) == 10
    assert set(re.findall(r"^  run: (.*)", page, re.M)) < set(commands)


def test_the_example_folder_has_the_pages_files_with_the_fence_added():
    page = (ROOT / "docs/tutorial.md").read_text()
    kernel, test = re.findall(r"```python\n(.*?)```", page, re.S)
    folder = ROOT / "examples/swiglu"
    assert (folder / "test_swiglu.py").read_text() == test
    assert (folder / "swiglu.py").read_text().replace("        plgpu.commit_smem()\n", "") == kernel


def words(text):
    """Which block or row meets a hazard first depends on the seed."""
    text = re.sub(r"/\S*/", "", " ".join(text.split()))
    return re.sub(r"(block |warp |smem\[)[\d,]+", r"\1", text)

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
    variables = environment(PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    printed, commands = "", 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "python":
            (tmp_path / "swiglu.py").write_text(block)
        for line in block.splitlines() if language == "sh" else ():
            done = subprocess.run(
                line, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True
            )
            status = int(line.partition("# exits ")[2] or 0)
            assert done.returncode == status, line + done.stdout + done.stderr
            printed, commands = words(done.stdout), commands + 1
        for line in block.splitlines() if language == "text" else ():
            assert words(line) in printed
    assert commands == 9


def words(text):
    """Which block or byte meets a hazard first depends on the seed."""
    text = re.sub(r"/\S*/", "", " ".join(text.split()))
    return re.sub(r"(block|byte|warp) [\d,]+", r"\1", text)

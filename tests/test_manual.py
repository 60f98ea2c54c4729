"""The examples in the manual's pages on commands, files, suites and testbenches all run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["commands", "files", "suites", "testbenches", "opencl"])
def test_examples_run(page, tmp_path):
    if page == "testbenches" and not (shutil.which("iverilog") or os.environ.get("CI")):
        pytest.skip("iverilog is not installed")
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    env = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    programs = {"sh": ["bash", "-eo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
    blocks = re.findall(
        r"(?ms)^```(sh|python|toml)\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text()
    )
    assert blocks
    for language, text in blocks:
        if language == "toml":  # its first line is a comment with its name
            (tmp_path / text.split()[1]).write_text(text)
        else:
            subprocess.run([*programs[language], text], cwd=tmp_path, env=env, check=True)

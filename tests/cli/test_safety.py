"""No file of the user's is lost, no old pass stays, and exit 1 means a mismatch."""

import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

X = np.int8([[1, -2, 3], [4, 5, -6]])


@pytest.fixture(autouse=True)
def inputs(cli):
    np.save("x.npy", X)
    np.savez("two.npz", a=X, b=X)


@pytest.mark.parametrize(("format", "file"), [("hex", "x.hex"), ("c", "x.h"), ("raw", "x.bin")])
def test_export_replaces_a_users_file_only_by_force(cli, format, file):
    Path(file).write_text("mine")
    assert "--force" in cli(f"export x.npy --format {format} -o .", code=2).err
    assert Path(file).read_text() == "mine"
    cli(f"export x.npy --format {format} -o . --force")
    cli(f"export x.npy --format {format} -o .")
    assert Path(file).read_bytes() != b"mine"


def test_export_renews_its_own_folder_until_a_file_is_edited(cli):
    cli("export two.npz --format hex -o out")
    np.savez("two.npz", a=-X, b=-X)
    cli("export two.npz --format hex -o out")
    cli("compare out/two/a.hex two.npz:a")
    Path("out/two/b.hex").write_text("00\n")
    os.utime("out/two/b.hex", (4e9, 4e9))
    np.savez("two.npz", a=X, b=X)
    cli("export two.npz --format hex -o out", code=2)
    cli("compare out/two/a.hex x.npy", code=1)  # nothing was written


def test_a_result_does_not_replace_an_archive(cli):
    with zipfile.ZipFile("mine", "w") as archive:
        archive.writestr("notes.txt", "mine")
    assert "--force" in cli("run abs x.npy -o mine", code=2).err


@pytest.mark.parametrize("option", ["--html", "--junit"])
@pytest.mark.parametrize("line", ["compare a a", "validate abs x.npy --actual a/y.npy"])
def test_a_report_replaces_a_users_file_only_by_force(cli, line, option):
    os.mkdir("a")
    np.save("a/y.npy", abs(X))
    Path("a/notes.txt").write_text("mine")
    assert "--force" in cli(f"{line} {option} a/notes.txt", code=2).err
    assert Path("a/notes.txt").read_text() == "mine"
    cli(f"{line} {option} a/notes.txt --force")
    cli(f"{line} {option} a/notes.txt")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compare x.npy gone.npy", "gone.npy"),
        ("compare x.npy x.npy --atoll 1", "--atoll"),
        ("validate abs gone.npy", "gone.npy"),
        ("validate absolute x.npy", "absolute"),
    ],
)
def test_an_error_takes_the_place_of_an_earlier_pass(cli, line, words):
    cli("compare x.npy x.npy --junit r.xml --html=r.html")
    cli(f"{line} --junit r.xml --html=r.html", code=2)
    root = ElementTree.parse("r.xml").getroot()
    assert root.attrib == {"tests": "1", "failures": "0", "errors": "1"}
    assert words in root.find(".//error").get("message")
    assert words in Path("r.html").read_text() and "PASS" not in Path("r.html").read_text()


def interrupted(statement, line):
    """Run a command in a process of its own, in which `statement` precedes the work."""
    script = f"""if True:
        import ctypes, os, signal, sys
        from tensorop.api import comparing, running
        from tensorop.cli.main import main
        def before(work):
            def run(*arguments, **keywords):
                {statement}
                return work(*arguments, **keywords)
            return run
        running.execute = before(running.execute)
        comparing.compare_dumps = before(comparing.compare_dumps)
        sys.exit(main())"""
    command = [sys.executable, "-c", script, *line.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("os.truncate('large.npy', 0)", "cut short"),
        ("os.kill(os.getpid(), signal.SIGQUIT)", "SIGQUIT"),
        ("os.kill(os.getpid(), signal.SIGXCPU)", "SIGXCPU"),
        ("ctypes.CDLL(None).exit(1)", "a library ended"),  # as OpenBLAS does without memory
        ("os.abort()", "SIGABRT"),
        ("os.kill(os.getpid(), signal.SIGUSR1)", "SIGUSR1"),
        ("signal.raise_signal(signal.SIGILL)", "SIGILL"),
        ("sys.exit(1)", "called sys.exit(1)"),
        ("import threading as t; t.stack_size(1 << 60); t.Thread().start()", "no thread"),
    ],
)
def test_whatever_ends_a_command_gives_exit_2_and_leaves_nothing(statement, words):
    np.save("large.npy", np.ones(1 << 20, np.float32))
    before = sorted(os.listdir())
    result = interrupted(statement, "run abs large.npy --backend reference -o y.npy")
    assert result.returncode == 2 and words in result.stderr
    assert sorted(os.listdir()) == before


def test_a_killed_command_leaves_no_earlier_pass(cli):
    cli(line := "compare x.npy x.npy --junit r.xml")
    assert interrupted("os.kill(os.getpid(), signal.SIGKILL)", line).returncode == -signal.SIGKILL
    assert "did not finish" in Path("r.xml").read_text()


@pytest.mark.parametrize("kibibytes", [200_000, 300_000])
def test_a_right_product_never_exits_1_for_lack_of_memory(kibibytes):
    np.save("a.npy", np.ones((2000, 2000), np.float32))
    np.save("y.npy", np.full((2000, 2000), 2000, np.float32))
    line = f"ulimit -v {kibibytes}; exec $0 -m tensorop validate matmul a.npy a.npy --actual y.npy"
    result = subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, timeout=100)
    assert result.returncode == 0 or (result.returncode == 2 and b"error: " in result.stderr)


def test_scales_in_blocks_are_refused(cli):
    np.save("codes.npy", np.ones((4, 2), np.int8))
    np.save("scales.npy", np.float32([[1, 2], [3, 4]]))
    assert "blocks" in cli("run dequantize codes.npy --quant x=scales.npy", code=2).err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("validate abs x.npy --actual x.npy --actual=right.npy", "--actual is given twice"),
        ("fuzz abs --backend reference --dtype f16 --dtype f32", "it takes one TYPE,..."),
        ("validate cases s.toml outputs", "no suites or goldens in outputs"),
        ("validate s.toml", "go to validate cases"),
        ("export s.toml --format c -o headers", "is a suite"),
    ],
)
def test_nothing_that_is_named_goes_unchecked(cli, line, words):
    np.save("right.npy", abs(X))
    Path("s.toml").write_text('op = "abs"\nx.shape = [3]')
    os.mkdir("outputs")
    np.save("outputs/s.npy", X)
    assert words in cli(line, code=2).err


def test_a_pass_without_actual_says_what_was_checked(cli):
    assert "numba backend; give your own output as --actual" in cli("validate abs x.npy").out
    assert not cli("validate abs x.npy --backend reference").err

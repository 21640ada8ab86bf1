"""What the tests of every part share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def shared_file(name):
    """A public data file that is kept beside the repository. Skips the test if it is absent."""
    path = SHARED / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not at hand")
    return path


def run_python(*arguments, env=None, cwd=ROOT, status=0):
    """Run Python in a new process, check its exit status and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_code(code, **options):
    return run_python("-c", textwrap.dedent(code), **options)

"""The store works on SQLite 3.34, which is what RHEL 9 has."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import ROOT, missing

LIBRARY = ROOT / ".tools" / "sqlite" / "lib" / "libsqlite3.so.0"
SUBJECTS = ["commits", "versions", "branches", "cleanup", "migration"]
PROGRAM = """
import sqlite3, sys, pytest
assert sqlite3.connect("").execute("SELECT sqlite_version()").fetchone() == ("3.34.0",)
sys.exit(pytest.main(["--quick", "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


def test_the_store_s_quick_tests_pass_on_it():
    if not LIBRARY.exists():
        missing("SQLite 3.34", "micromamba create -p .tools/sqlite -c conda-forge sqlite=3.34.0")
    # This Python's own comes second, for the newer functions that it links to and we never call.
    own = re.search(r"/\S+/libsqlite3\.so\S*", Path("/proc/self/maps").read_text())
    if not own:
        missing("a shared libsqlite3", "use a Python that links to one")
    files = [f"tests/storage/test_{subject}.py" for subject in SUBJECTS]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *files],
        cwd=ROOT,
        env=os.environ | {"LD_PRELOAD": f"{LIBRARY} {own[0]}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d\d passed", done.stdout)

import pytest
from walls import breaches


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("a/x.py", "from ._hidden import thing", True),
        ("a/room/x.py", "from .._hidden import thing", True),
        ("b/x.py", "from ..a.door import thing", True),
        ("b/x.py", "from os import _exit", True),
        ("b/x.py", "from ..a._hidden import thing", False),
        ("b/x.py", "from ..a import _hidden", False),
        ("b/x.py", "from ..a.door import _thing", False),
        ("b/x.py", "def late(): import varhouse.a._hidden", False),
        ("a/x.py", "from .room._hidden import thing", False),
        ("a/x.py", "# pyright: reportPrivateUsage=false", False),
        ("a/x.py", "other._thing  # pyright: ignore", False),
    ],
)
def test_a_private_name_stays_in_its_folder(tmp_path, file, line, allowed):
    for folder in ("a/room", "b"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / file).write_text(line)
    assert len(breaches(tmp_path, ["a", "b"])) == (0 if allowed else 1)

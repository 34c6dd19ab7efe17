"""Operations on single elements, in a store and through a client."""

import numpy as np
import pytest
from support import assert_same

from varhouse.tensor import MismatchError


@pytest.mark.parametrize("count", [0, 5, 50_000])
def test_elements_change_beside_rows_and_repeats_add_up(model, values, count):
    elements = np.random.default_rng(0).integers(0, 4096 * 32, count, np.uint32).repeat(2)
    with model.transaction() as t:
        t.assign("table", 3, indices=[7])
        t.add("table", np.ones(len(elements), np.float32), elements=elements)
        t.assign("table", 9, elements=[7 * 32 + 1])
        t.assign("step", [4], elements=[0])
        t.assign("words", [b"new"], elements=[1])
    expected = values["table"].copy()
    expected[7] = 3
    np.add.at(expected.reshape(-1), elements, np.float32(1))
    expected[7, 1] = 9
    assert_same(model.read("table"), expected)
    assert (model.read("step"), model.read("words").tolist()) == (4, [b"a\0", b"new"])


@pytest.mark.parametrize(
    ("part", "complaint"),
    [
        ({"elements": [32]}, r"element 32 is not in \[0, 32\)"),
        ({"elements": [-1]}, "element -1"),
        ({"elements": np.ones(1)}, "must be integers"),
        ({"elements": [1, 2]}, r"expected shape \[2\]"),
        ({"elements": [1], "indices": [1]}, "give one of them"),
    ],
)
def test_bad_elements_are_refused(model, part, complaint):
    with pytest.raises(MismatchError, match=f"half.*{complaint}"):
        model.assign("half", [1], **part)
    assert len(model.revisions()) == 1

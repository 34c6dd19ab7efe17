"""A push gives a branch exactly the checkpoint, whatever the main line does then or later."""

import numpy as np
from support import assert_same


def test_it_claims_what_it_leaves_as_it_is(model, values):
    branch = model.branch("b")
    branch.push(values)
    with model.transaction() as t:
        t.add("table", 1, indices=[0])
        t.add("step", 1)
        t.assign("words", ["x", "y"])
    with branch.snapshot() as found:
        for name, value in values.items():
            assert_same(found[name], value)


def test_the_main_line_may_move_between_the_comparison_and_the_commit(model, values):
    compared = []

    def train_once_all_is_compared(size):
        compared.append(size)
        if len(compared) == len(values):
            model.add("table", 1, indices=[0])

    branch = model.branch("b")
    revision = branch.push(values, set_label="staged", progress=train_once_all_is_compared)
    assert np.array_equal(branch.read("table", revision=revision), values["table"])
    assert not np.array_equal(model.read("table"), values["table"])

"""Choosing among options that compete for items."""

import numpy as np
import pytest

from pvlight.inventory.packing import Options


def options_of(*item_sets):
    owners = np.repeat(np.arange(len(item_sets)), [len(items) for items in item_sets])
    return Options(owners, np.concatenate(item_sets))


def test_without_loops_the_probabilities_are_exact():
    # The packings are none, each option alone, and the first with the last: 1 + 2 + 3 + 4 + 2 × 4 = 18.
    probabilities = options_of([0, 1], [1, 2], [2, 3]).probabilities(np.log([2, 3, 4]))
    assert probabilities == pytest.approx(np.array([10, 3, 12]) / 18)


def test_two_options_beat_the_one_that_is_best_alone_and_one_that_is_worth_nothing_is_left():
    chosen = options_of([0, 1], [1, 2], [2, 3], [4, 5]).choose(np.log([50, 80, 50, 0.5]))
    assert chosen.tolist() == [True, False, True, False]


def test_equal_rivals_give_one_choice():
    assert options_of([0, 1], [0, 2], [0, 3]).choose(np.ones(3)).sum() == 1

import numpy as np

from pvlight.inference.predictor import windows_around


def test_few_sizes_still_give_disjoint_windows_that_hold_the_usual_ones():
    rng, sizes = np.random.default_rng(0), {False: set(), True: set()}
    for _ in range(100):
        candidates, covered = np.zeros((640, 640), bool), {}
        for row, column, height, width in rng.integers(1, (640, 640, 90, 90), (2, 4)):
            candidates[row : row + height, column : column + width] = True
        for few in sizes:
            covered[few] = np.zeros(candidates.shape, int)
            for window in windows_around(candidates, few) or [np.s_[:, :]]:
                covered[few][window] += 1
                sizes[few].add(candidates[window].shape)
        assert covered[True].max() == 1
        assert (covered[True] >= covered[False]).all()
    assert sizes[True] == {(192, 192), (384, 384), (640, 640)}
    assert len(sizes[False]) > 20

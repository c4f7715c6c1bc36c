"""The ids of arrays, which are whole numbers unless a user's polygons came with text."""

import numpy as np
from pandas import Series, to_numeric


def numbers_of(ids: Series) -> Series:
    """Return the ids as numbers, with NaN for text and for long codes, which count nothing."""
    numbers = to_numeric(ids, errors="coerce").astype(float)
    return numbers.where(numbers.abs() < 1e15)


def highest_number(ids: Series) -> int:
    return int(np.nan_to_num(numbers_of(ids).max()))


def complete_ids(ids: Series, highest_used: int = 0) -> Series:
    """Number the arrays that have no id, after the highest number that is or was in use."""
    first = max(highest_used, highest_number(ids)) + 1
    numbers = Series(np.arange(ids.isna().sum()) + first, ids.index[ids.isna()])
    if ids.dtype.kind in "iuf" and (ids.dropna() % 1 == 0).all():
        return ids.fillna(numbers).astype("int64")
    return ids.astype(object).fillna(numbers.astype("str")).astype("str")

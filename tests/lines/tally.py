"""Counts calls in a way that dlkit does not take for an effect, as it would a list's `append`."""

NOTED = []
note = NOTED.append

SIZE = 8  # a setting in another module than the dataset's


def size():
    return SIZE

"""What a reading thread and the engine may do at the same moment, where there is no GIL."""

import pytest

from aioloader.sources.iterable.readers import IterableReader
from aioloader.sources.read.reader import FileReader


@pytest.mark.parametrize(("kind", "slot"), [(IterableReader, "on_item"), (FileReader, "on_chunk")])
def test_a_waiter_that_comes_just_after_the_reader_looked_is_kept(kind, slot):
    class Raced(kind):
        def __getattribute__(self, name):
            if name == slot:
                setattr(self, slot, print)
                return None
            return super().__getattribute__(name)

    raced = object.__new__(Raced)
    raced._notify()
    assert vars(raced)[slot] is print

import io
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader.formats.base import Options
from aioloader.formats.parquet import ParquetReader, pages_of, span_of
from tests.formats.parsing import in_memory


def written(texts, **how):
    pq.write_table(pa.table({"a": texts}), buffer := io.BytesIO(), **how)
    return buffer.getvalue()


def pages_in(data):
    chunk = pq.read_metadata(io.BytesIO(data)).row_group(0).column(0)
    return list(pages_of(in_memory(data).range, *span_of(chunk)))


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_unique_values_that_outgrow_their_dictionary_are_decoded_once(monkeypatch, version, checksums):
    texts = [f"{n:0100}" for n in range(20_000)]
    data = written(texts, data_page_version=version, write_page_checksum=checksums)
    dictionary, *others = pages_in(data)
    assert dictionary.is_dictionary and dictionary.size == 104 * dictionary.values
    assert sum(page.values for page in others if page.uses_dictionary) == dictionary.values < len(texts)
    assert sum(page.values for page in others) == len(texts)
    file = ParquetReader(in_memory(data), Options())
    monkeypatch.delattr(pq, "ParquetReader")
    assert [row["a"] for batch in file.batches(0) for row in file.records(batch, "")] == texts


def test_a_repeated_value_counts_even_if_the_dictionary_is_given_up_later():
    texts = ["x" * 100_000] * 1024 + [f"{n:0100}" for n in range(20_000)]
    data = written(texts)
    assert not pages_in(data)[-1].uses_dictionary
    assert max(batch.nbytes for batch in ParquetReader(in_memory(data), Options()).batches(0)) < 17 << 20


@given(st.lists(st.tuples(st.integers(4, 70), st.integers(0, 255)), max_size=4))
def test_a_damaged_header_is_a_value_error_at_worst(edits):
    data = bytearray(written(["a", "b", "a"]))
    for at, byte in edits:
        data[at] = byte
    with suppress(ValueError):
        assert all(page.size >= 0 for page in pages_of(in_memory(data).range, 4, 70))

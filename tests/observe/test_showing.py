"""`Stats` at a prompt, in a notebook and in a logger."""

import math
import re
from xml.etree import ElementTree

import numpy as np

from aioloader import Loader, mix, source


def test_a_notebook_gets_the_table_and_a_prompt_the_text():
    name = "<b>bold</b> & co"
    with Loader(mix({name: source(range(5))}).map(str, name=name)) as loader:
        assert "Nothing has been loaded" in loader.stats()._repr_html_()
        list(loader)
    stats = loader.stats()
    page = ElementTree.fromstring(f"<div>{stats._repr_html_().replace('<br>', '<br/>')}</div>")
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert rows[1:] == [[stage.name, *stage.cells()] for stage in stats.stages] and len(rows[0]) == len(rows[1])
    assert page.find(".//b") is None and stats.advice in page.find("p").itertext()
    assert repr(stats) == str(stats) and name in repr(stats) and "StageStats" not in repr(stats)


def test_scalars_are_plain_finite_numbers_under_names_that_stay():
    mixed = mix({"web/en": source(range(4)), "code": source(range(4))}, by=lambda _: np.float32(1))
    pipeline = mixed.map(lambda n: n).filter(lambda n: n % 2).map(abs, name="lambda_2").batch(2)
    with Loader(pipeline) as loader:
        found = [loader.stats().scalars(), *(loader.stats().scalars() for _ in range(2) for _ in loader)]
        last = loader.stats().scalars()
    for scalars in [*found, last]:
        assert all(type(value) in (int, float) and math.isfinite(value) for value in scalars.values())
        assert all(re.fullmatch(r"[\w./-]+", name) for name in scalars) and scalars.keys() <= last.keys()
    assert found[1].keys() == last.keys()
    assert [last[f"stages/{name}/count"] for name in ("lambda", "lambda_2", "lambda_2_2")] == [16, 16, 8]
    assert (last["batches"], last["skips"], last["sources/web_en/share"]) == (4, 0, 0.5)

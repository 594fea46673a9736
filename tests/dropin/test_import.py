"""Only `DataLoader` depends on private names of torch."""

import pytest

import aioloader
from tests.support import run_python


def test_the_name_is_listed_and_others_are_not_made_up():
    assert "DataLoader" in dir(aioloader) and aioloader.DataLoader.__name__ == "DataLoader"
    assert not hasattr(aioloader, "DataLoaders")


@pytest.mark.slow
def test_the_rest_works_when_torch_has_moved_its_private_names():
    code = """if True:
        import sys, torch.utils.data
        del torch.utils.data._utils, torch.utils.data.dataloader._BaseDataLoaderIter
        sys.modules.update({name: None for name in sys.modules if name.startswith("torch.utils.data._utils")})
        import aioloader, aioloader.cli.doctor, aioloader.cli.profile
        print([batch.tolist() for batch in aioloader.Loader(aioloader.source(range(3)).batch(2))])
        aioloader.DataLoader
    """
    done = run_python("-c", code)
    assert done.stdout == "[[0, 1], [2]]\n" and "torch.utils.data._utils" in done.stderr.splitlines()[-1]

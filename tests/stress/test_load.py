import pytest

import kvffi
from stress.client import Client
from stress.load import SETTINGS, Site

pytestmark = pytest.mark.threads


@pytest.mark.parametrize("name", SETTINGS)
def test_a_short_mixed_load(name, tmp_path):
    site = Site(SETTINGS[name], tmp_path, kvffi.open_store(tmp_path / "store", timeout=60))
    site.run(seed=0, turns=120)
    acts = {name for name, method in vars(Client).items() if hasattr(method, "weight")}
    assert len(acts - set(site.counts)) <= 1  # the threads' order decides which a full pool refuses
    assert site.counts["hand-offs received"] and site.cache.stats().prefix_hits
    site.cache.clear()
    assert site.cache.stats().free_pages == site.cache.stats().total_pages

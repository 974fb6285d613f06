import pytest
from support.workshop import Workshop


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


@pytest.fixture
def synced(shop):
    shop.run("sync")
    return shop


@pytest.fixture
def released(synced):
    synced.run("check_public_api", "--update")
    return synced

import pytest
from support.bundle import ROOT
from support.workshop import python


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    out = tmp_path_factory.mktemp("bundle") / "a build"
    python(ROOT / "scripts/build.py", "--out", out)
    return out

import shutil

import pytest

from lrs.cli.main import main


@pytest.fixture(scope="session")
def collected(lab):
    main([*map(str, ["collect", *lab.flags, "--out", lab.folder / "traces"])])
    return lab.folder / "traces"


@pytest.fixture
def traces(collected, tmp_path):
    """A copy of the store, with no checkpoints from other tests."""
    return shutil.copytree(collected, tmp_path / "traces")

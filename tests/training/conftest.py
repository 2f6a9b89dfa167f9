import shutil

import pytest

from lrs.cli.main import main
from tests.training.common import SMALL


@pytest.fixture(scope="session")
def collected(lab):
    main([*map(str, ["collect", *lab.flags, "--out", lab.folder / "traces"])])
    return lab.folder / "traces"


@pytest.fixture
def traces(collected, tmp_path):
    """A copy of the store, with no checkpoints from other tests."""
    return shutil.copytree(collected, tmp_path / "traces")


@pytest.fixture(scope="session")
def fitted(lab):
    main([*map(str, ["fit", *lab.flags, *SMALL, "--out", lab.folder / "fitted"])])
    return lab.folder / "fitted"


@pytest.fixture
def done(fitted, tmp_path):
    """A copy of the fitted bundle, with its store and all the work that was kept there."""
    shutil.copytree(fitted.with_suffix(".traces"), tmp_path / "done.traces")
    return shutil.copytree(fitted, tmp_path / "done")

import tarfile
from pathlib import Path

import pytest

from tests.release.record import write_inputs
from tests.release.tour import Tour

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder in which a release is recorded."""
    return request.param


@pytest.fixture
def unpack(release, tmp_path):
    def unpacked(name):
        with tarfile.open(release / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path / name, filter="data")
        return tmp_path / name

    return unpacked


@pytest.fixture
def stored(unpack):
    """A fresh copy of what the release stored, beside its inputs."""
    return unpack("stored")


@pytest.fixture(scope="session")
def tour(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("tour"))
    return Tour(folder).take()

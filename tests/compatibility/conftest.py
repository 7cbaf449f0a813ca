import zipfile

import pytest

from tests.processes import REPOSITORY

RELEASES = sorted(REPOSITORY.glob("tests/samples/release-*"))


@pytest.fixture(scope="session", params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path_factory):
    """An earlier release, unpacked: its wheel in `site/`, and its examples in `examples/`. Do not change it."""
    folder = tmp_path_factory.mktemp(request.param.name)
    (wheel,) = request.param.glob("*.whl")
    for archive, place in ((wheel, folder / "site"), (request.param / "examples.zip", folder)):
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(place)
    return folder

"""Files of format 2 open whole. A failure means that the layout or the hash has changed, which needs a new format."""

import tarfile

import pytest

from fastlimit import SharedStore
from tests.formats.pinned import ARCHIVE, CASES, KEYS
from tests.formats.test_released import check_answers, needs_files

pytestmark = needs_files


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Each case has a name, and so a file, of its own."""
    directory = tmp_path_factory.mktemp("shared-2")
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            archive.makefile(member, directory / member.name)
            (directory / member.name).chmod(0o600)
    return directory


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_files_of_format_2(directory, case):
    check_answers(case, SharedStore(directory, case.max_bytes), KEYS)
    assert len(list(directory.iterdir())) == len(CASES)

"""Files of format 2 open whole. A failure means that the layout or the hash has changed, which needs a new format."""

import tarfile

import pytest

from fastlimit import SharedStore
from fastlimit.reference import ReferenceStore
from tests.formats.pinned import ARCHIVE, CASES, KEYS, TENANT_KEYS, TENANTS, play_tenants, tenants
from tests.formats.test_released import check_answers, needs_files

pytestmark = needs_files


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Each case has a name, and so a file, of its own."""
    directory = tmp_path_factory.mktemp("shared-2")
    return unpack(ARCHIVE, directory)


def unpack(path, directory):
    with tarfile.open(path) as archive:
        for member in archive:
            archive.makefile(member, directory / member.name)
            (directory / member.name).chmod(0o600)
    return directory


def test_names_tuples_places_calendars_pauses_and_own_rates(tmp_path):
    expected, clock = play_tenants(ReferenceStore())
    stored = tenants(SharedStore(unpack(TENANTS, tmp_path), 2**18), clock)
    for key in TENANT_KEYS:
        assert [limiter.usage(key) for limiter in stored] == [limiter.usage(key) for limiter in expected]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_files_of_format_2(directory, case):
    check_answers(case, SharedStore(directory, case.max_bytes), KEYS)
    assert len(list(directory.iterdir())) == len(CASES)

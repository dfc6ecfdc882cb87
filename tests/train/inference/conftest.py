from contextlib import closing

import pytest

from tests.support.workers import Workers


@pytest.fixture(scope="module")
def workers():
    with closing(Workers()) as pool:
        yield pool

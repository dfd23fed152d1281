from contextlib import ExitStack

import pytest

from tests.proof.forked import Forked


@pytest.fixture
def forked(tmp_path):
    """Like `sidecar`, but quick to start. With `wait=False` it may not be answering yet."""
    with ExitStack() as stack:

        def start(*args, wait=True, **options):
            sidecar = Forked(tmp_path, *args, **options)
            stack.callback(sidecar.close)
            return sidecar.start(wait=wait)

        yield start

import os
import secrets

import pytest

import gdr_transport as gdrt

os.environ.update(GDRT_INTERFACES="lo", GDRT_SECRET=secrets.token_hex(16))
for inherited in ("GDRT_LOG", "GDRT_RANK", "RANK", "PMIX_RANK", "PMI_FD", "SLURM_STEP_NUM_TASKS"):
    os.environ.pop(inherited, None)


@pytest.fixture
def pair():
    """Give the two ends of a connection between two contexts."""
    with gdrt.Context() as ours, gdrt.Context() as theirs:
        yield ours.connect(theirs.address()), theirs.connect(ours.address())

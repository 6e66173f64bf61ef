"""Arguments from which Python cannot tell an output's shape."""

import pytest

from specs import all_listed
from support.refusals import assert_names


@pytest.mark.parametrize(("attempt", "parts"), all_listed("unallocatable"))
def test_output_cannot_be_allocated(attempt, parts):
    with pytest.raises(ValueError, match="expected") as error:
        attempt()
    assert_names(str(error.value), *parts)

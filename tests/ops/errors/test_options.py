"""Options out of range, and optional arguments that need each other."""

import pytest

from specs import all_listed
from support.refusals import assert_names
from support.samples import sample


@pytest.mark.parametrize(("name", "argument", "value"), all_listed("bad_options"))
def test_bad_option(device, name, argument, value):
    message = sample(name, device).replace(**{argument: value}).refusal()
    assert_names(message, name, argument, got=value)


@pytest.mark.parametrize(
    "case", all_listed("incomplete"), ids=lambda case: "-".join((case.sample, *case.absent))
)
def test_tensors_that_go_together(device, case):
    message = sample(case.sample, device).replace(**dict.fromkeys(case.absent)).refusal()
    assert_names(message, case.sample, case.blamed, case.expected, case.got)

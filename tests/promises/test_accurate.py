"""Promise 6: every sample agrees with the formulas in float64, in its worst element or row."""

import pytest

from support.samples import every_sample, sample, spec_of


@every_sample
@pytest.mark.usefixtures("default_device")
def test_results_match_the_reference(device, name):
    spec_of(name).check(sample(name, device))

"""The CPU, and a GPU with ONEPASS_CHECK=1, name the first bad length, slot or index."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest

from specs import all_listed
from support.call import refusal_on


@pytest.fixture(scope="module")
def checking_process():
    """A process with ONEPASS_CHECK=1, which the library reads only once."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.putenv, ("ONEPASS_CHECK", "1")) as process:
        yield process


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("build", "message"),
    all_listed("bad_elements"),
    ids=lambda value: value.split(": ")[1] if isinstance(value, str) else "",
)
def test_check_mode_names_the_bad_element(checking_process, device, build, message):
    assert checking_process.submit(refusal_on, device, pickle.dumps(build())).result() == message

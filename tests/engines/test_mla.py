"""What each call of a sparse layer waits for. The pretend GPU's streams would hide a race."""

from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch

from onepass.engines.mla import absorb_and_select, absorb_only


class Stream:
    """A stream or an event, which knows the calls that end before its next one begins."""

    def __init__(self, *ended):
        self.ended = set(ended)

    def wait_stream(self, other):
        self.ended |= other.ended

    def record_event(self):
        return deepcopy(self)

    wait_event = wait_stream


class Capture:
    """Notes the predecessors of each call. The layer's first projection is on the main stream."""

    def __init__(self):
        self.main = self.current = Stream("compress")
        self.predecessors = {}

    @contextmanager
    def on(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous

    def call(self, name, result=None):
        def launch(*_):
            self.predecessors[name] = set(self.current.ended)
            self.current.ended.add(name)
            return result

        return launch


@pytest.fixture
def capture(monkeypatch):
    capture = Capture()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: capture.current)
    monkeypatch.setattr(torch.cuda, "stream", capture.on)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    return capture


def test_the_selection_waits_only_for_its_queries_and_keys(capture):
    names = ("append_keys", "append_latents", "absorb", "select")
    calls = {name: capture.call(name) for name in names}
    absorb_and_select(Stream(), queries=capture.call("queries", (None, None)), **calls)
    assert capture.predecessors == {
        "queries": {"compress"},
        "append_keys": {"compress"},
        "append_latents": {"compress", "append_keys"},
        "select": {"compress", "queries", "append_keys"},
        "absorb": {"compress", "queries", "append_keys", "append_latents"},
    }
    assert capture.main.ended == {"compress", *capture.predecessors}


def test_with_given_lists_the_latents_are_stored_beside_the_queries(capture):
    calls = {name: capture.call(name) for name in ("append_latents", "absorb")}
    absorb_only(Stream(), queries=capture.call("queries", (None,)), **calls)
    assert capture.predecessors == {
        "queries": {"compress"},
        "append_latents": {"compress"},
        "absorb": {"compress", "queries"},
    }
    assert capture.main.ended == {"compress", *capture.predecessors}

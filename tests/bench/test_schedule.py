"""The order of the peers, and the processes that they get, with stand-ins for those."""

import os
import pickle
from typing import NamedTuple

import pytest

from onepass.bench import CASES, schedule
from onepass.bench.cases import lightllm
from onepass.bench.cases.delta_layer import VLLM, VLLM_RECURRENCE
from onepass.bench.cases.model import STOCK, WITH_FLA
from onepass.bench.peers import measure_peer, warm_peer
from onepass.bench.schedule import Job, time_peers

NAMES = ("kda-prepare/h8-t8192", "delta-mixer/h8-t8192", "top-k/r1-n32768-k512", "model/glm-t8192")
JOBS = [Job(CASES[name], peer) for name in NAMES for peer in CASES[name].peers()]


class Event(NamedTuple):
    worker: object
    function: object
    job: Job


@pytest.fixture
def events(monkeypatch):
    events = []

    class Worker:
        def __init__(self, prepare=None):
            self.prepare = pickle.loads(pickle.dumps(prepare))

        def call(self, function, *job, **_):
            pickle.dumps((function, job))
            events.append(Event(self, function, Job(*job)))
            return 1.0

        def close(self):
            pass

    monkeypatch.setattr(schedule, "Worker", Worker)
    monkeypatch.setattr(schedule, "pin_toolchain", lambda: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return events


@pytest.mark.usefixtures("events")
def test_models_come_first_and_generated_kernels_last():
    assert [job.peer for job, _ in time_peers(JOBS)] == [
        *(STOCK, WITH_FLA, "FLA", "FLA", "FlashKDA", "cuDNN frontend"),
        *(lightllm.NAME, VLLM, VLLM_RECURRENCE, "torch.topk", "FlashInfer", "torch.compile"),
    ]


def test_each_peer_is_timed_in_a_process_that_is_ready_for_it(events):
    list(time_peers(JOBS))
    timed, warmed = (
        {event.job.peer: event.worker for event in events if event.function is function}
        for function in (measure_peer, warm_peer)
    )
    without_fla = (
        "torch.compile",
        "torch.topk",
        "FlashInfer",
        lightllm.NAME,
        VLLM,
        VLLM_RECURRENCE,
    )
    assert warmed == {peer: timed[peer] for peer in without_fla}
    assert timed[STOCK].prepare.keywords == {"with_fla": False}
    assert timed[STOCK] is not timed[WITH_FLA]


def test_fla_is_compiled_for_a_peer_that_borrows_its_kernels(events):
    case = CASES["delta-mixer/h8-t8192"]
    list(time_peers([Job(case, "FlashKDA")]))
    assert {event.job for event in events[:-1]} == {Job(case, "FLA")}

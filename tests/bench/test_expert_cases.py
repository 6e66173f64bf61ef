"""The cases of the router and the experts have the routing and the rows that they describe."""

from dataclasses import replace

import pytest
import torch

from onepass.bench import CASES, report
from onepass.bench.case import Sampler
from onepass.bench.cases import vllm_decode
from onepass.bench.cases.expert_weights import BF16, FP8, MXFP4
from onepass.bench.peers import MismatchError, check_peer

FAMILIES = ("route", "moe", "grouped-ffn")


def experts_in_use(case, sets):
    sampler = Sampler("cpu")
    draws = (case.draw_ids(sampler) for _ in range(sets))
    return [ids[ids < case.local].unique().numel() for ids in draws]


@pytest.mark.parametrize("name", ["tp8-t8", "tp8-t32", "ep8-t32", "bf16-t32", "mxfp4-t32"])
def test_every_set_touches_the_experts_that_its_bytes_assume(name):
    case = CASES[f"moe/{name}"]
    assert experts_in_use(case, 4) == pytest.approx([case.expected_experts] * 4, abs=1)


def test_a_third_of_single_tokens_have_no_local_route():
    assert experts_in_use(CASES["moe/ep8-t1"], 900).count(0) == pytest.approx(305, abs=45)


def test_one_expert_takes_every_token_and_routes_stay_distinct():
    ids = CASES["moe/tp8-one-t8192"].draw_ids(Sampler("cpu"))
    assert (ids[:, 0] == 0).all()
    assert (ids.sort().values.diff() > 0).all()
    assert ids.unique().numel() == 288


@pytest.mark.parametrize("weight_format", [BF16, FP8, MXFP4], ids=["bf16", "fp8", "mxfp4"])
def test_a_format_knows_its_size(weight_format):
    experts = weight_format.experts(Sampler("cpu"), 1, 256, 128)
    size = sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(experts))
    assert weight_format.expert_bytes(256, 128) == pytest.approx(size, rel=1e-3)


@pytest.mark.parametrize("name", ["low-latency-t1024", "expanded-t8192"])
def test_exactly_the_rows_that_are_written_are_compared(name, monkeypatch):
    assert sum(CASES[f"grouped-ffn/{name}"].counts) == pytest.approx(int(name[-4:]), rel=0.05)
    case = replace(CASES[f"grouped-ffn/{name}"], tokens=128, local=3, hidden=256, width=128)
    inputs = case.inputs(Sampler("cpu"))
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
    (out,) = case.ours(inputs)()
    assert out.any(-1).sum() == sum(case.counts)
    assert torch.equal(case.decode([out])[0], out[out.any(-1)])


@pytest.mark.parametrize(
    ("change", "agrees"),
    [
        (lambda weights, ids: (weights.flip(1), ids.flip(1)), True),
        (lambda weights, ids: (weights.flip(1), ids), False),
        (lambda weights, ids: (weights / 2.5, ids), False),
        (lambda weights, ids: (weights, (ids + 1) % 288), False),
    ],
    ids=["slot order", "swapped weights", "no scale", "other experts"],
)
def test_what_a_router_must_agree_on(change, agrees, monkeypatch):
    case = CASES["route/t32"]

    def peer(inputs):
        return lambda: change(*case.ours(inputs)())

    monkeypatch.setattr(type(case), "peers", lambda _: {"peer": peer})
    if agrees:
        check_peer(case, "peer", "cpu")
    else:
        with pytest.raises(MismatchError):
            check_peer(case, "peer", "cpu")


def test_the_page_has_a_table_for_each_family(record):
    record["ceilings"] |= {"flops_per_us": 1e9, "fp8_flops_per_us": 2e9}
    for case in CASES.values():
        if case.family in FAMILIES:
            work = {"bytes": case.bytes_moved, "flops": case.flops}
            peers = dict.fromkeys(case.peers(), 2.0)
            record["cases"][case.id] = {"us": 1.0, **work, "peers": peers, "not_measured": {}}
    page = report.render(record)[report.PAGE]
    assert [page.count(f"\n## {family}\n") for family in FAMILIES] == [1, 1, 1]
    assert f"| SGLang | DeepGEMM | {vllm_decode.NAME} | Marlin | Speed-up |" in page

"""The selection cases do the work that they name, and a peer is judged by its keys' scores."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from onepass.bench import CASES
from onepass.bench.case import Sampler
from onepass.bench.peers import MismatchError, check_peer
from support.select_peers import DEEP_GEMM, SMALL_SELECT_CASES

SELECTING = [case for case in SMALL_SELECT_CASES if case.family in ("top-k", "select-keys")]


@pytest.mark.parametrize("case", SELECTING, ids=lambda case: case.id)
def test_a_peer_may_list_in_any_order_but_not_one_other_key(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(**DEEP_GEMM))
    honest = next(iter(case.peers().values()))

    def check(change):
        def peer(inputs):
            return lambda: (change(honest(inputs)()[0]),)

        monkeypatch.setattr(type(case), "peers", lambda _: {"peer": peer})
        with torch.compiler.set_stance("force_eager"):
            check_peer(case, "peer", "cpu")

    def with_another_key(lists):
        lists[-1, 0] = min(set(range(case.k + 1)) - set(lists[-1].tolist()))
        return lists

    check(lambda lists: lists.flip(-1))
    with pytest.raises(MismatchError):
        check(with_another_key)


def test_a_prompts_operations_are_those_of_its_visible_pools():
    case = CASES["select-keys/q4096-n12288"]
    assert case.flops == pytest.approx(395.1e9, rel=1e-3)
    assert case.fp8_products
    assert not CASES["select-keys/q4096-n12288-bf16"].fp8_products


def test_decode_reads_shuffled_pages_in_deep_gemms_layout():
    case = replace(CASES["select-keys/b32-l128k"], batch=2, length=8192)
    inputs = case.inputs(Sampler("cpu"))
    assert inputs.cache.data_ptr() == inputs.packed.data_ptr()
    assert ((inputs.cache_scales >= 0.5) & (inputs.cache_scales <= 1.5)).all()
    pages = inputs.page_table.flatten()
    assert sorted(pages.tolist()) == list(range(64))
    assert (pages.diff() == 1).sum() < 8


def test_a_quarter_of_the_appending_requests_store_a_key():
    case = CASES["select-append/b32"]
    _, scales, _ = case.ours(case.inputs(Sampler("cpu")))()
    assert (scales > 0).sum() == 8

"""The CPU, and a GPU with ONEPASS_CHECK=1, name the first bad length, slot or index."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from support.call import refusal_on
from support.delta_layer import mixer_call, step_call
from support.ffn import swiglu_call
from support.gqa import packed, rotary_tables
from support.refusals import (
    checkpointed,
    paged_gqa,
    small_append,
    small_extra,
    small_gqa,
    small_kda,
    small_mixer,
    small_select,
    small_sparse,
    small_step,
)
from support.samples import BF16
from support.sparse_cache import append_call
from support.tensors import ints, poisoned
from support.top_k import top_k_call


@pytest.fixture(scope="module")
def checking_process():
    """A process with ONEPASS_CHECK=1, which the library reads only once."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.putenv, ("ONEPASS_CHECK", "1")) as process:
        yield process


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: small_gqa(seq_lens=ints([0, 9])), "gqa: seq_lens[1]: expected 0 to 8, got 9"),
        (lambda: small_gqa(seq_lens=ints([8, -1])), "gqa: seq_lens[1]: expected 0 to 8, got -1"),
        (
            lambda: small_gqa(seq_lens=ints([-1, 8]), length_offset=1),
            "gqa: seq_lens[1]: expected -1 to 7, got 8",
        ),
        (
            lambda: small_gqa(**rotary_tables(6, 64, BF16)),
            "gqa: seq_lens[1]: expected 0 to 6, got 8",
        ),
        (
            lambda: small_gqa(tokens=2, positions=ints([[0, 7], [8, 1]], torch.int64)),
            "gqa: positions[1, 0]: expected 0 to 7, got 8",
        ),
        (
            lambda: small_gqa(bias=torch.ones(1, 1, 1, 7)),
            "gqa: seq_lens[1]: expected 0 to 7, got 8",
        ),
        (
            lambda: small_gqa(tokens=3).replace(q_lens=ints([3, 4])),
            "gqa: q_lens[1]: expected 0 to 3, got 4",
        ),
        (
            lambda: small_gqa(first_slots=ints([8, -1])),
            "gqa: first_slots[1]: expected 0 to 8, got -1",
        ),
        (
            lambda: small_gqa(**packed([2, 3])).replace(cu_seqlens=ints([0, 2, 6])),
            "gqa: cu_seqlens[2]: expected 0 to 5, got 6",
        ),
        (
            lambda: small_gqa(tokens=5, cu_seqlens=ints([0, 4, 3])),
            "gqa: cu_seqlens[2]: expected at least 4, got 3",
        ),
        (
            lambda: small_gqa(max_tokens=2, **packed([2, 3])),
            "gqa: cu_seqlens[2]: expected at most 4, got 5",
        ),
        # Entries beyond a request's length, its window or its first slot may hold anything.
        (
            lambda: paged_gqa([[0, 1, -1, 9], [2, 3, 4, 6]]),
            "gqa: page_table[1, 3]: expected 0 to 5, got 6",
        ),
        (
            lambda: paged_gqa([[-1, 1, 9, 9], [-1, -1, -2, 5]], window=3, first_slots=ints([2, 0])),
            "gqa: page_table[1, 2]: expected 0 to 5, got -2",
        ),
        (
            lambda: paged_gqa([[9, 9, 9, 9], [-1, 3, 4, 5]], **packed([0, 2])),
            "gqa: page_table[1, 0]: expected 0 to 5, got -1",
        ),
        (
            lambda: swiglu_call(BF16, (3, 4, 8), counts=ints([0, 4, 5])),
            "swiglu: counts[2]: expected 0 to 4, got 5",
        ),
        (
            lambda: small_kda(slots=ints([-1, 4])),
            "kda_prepare: slots[1]: expected -1 to 3, got 4",
        ),
        (
            lambda: small_kda(dst_slots=ints([3, -2])),
            "kda_prepare: dst_slots[1]: expected -1 to 3, got -2",
        ),
        (
            lambda: small_kda(slots=ints([0, 1]), dst_slots=ints([2, 2])),
            "kda_prepare: dst_slots[1]: expected a slot that sequence 0 does not write, got 2",
        ),
        (
            lambda: small_kda(slots=ints([0, 1]), dst_slots=ints([1, 2])),
            "kda_prepare: slots[1]: expected a slot that sequence 0 does not write, got 1",
        ),
        (
            lambda: small_kda(cu_seqlens=ints([0, 5, 6])),
            "kda_prepare: cu_seqlens[2]: expected 0 to 5, got 6",
        ),
        (
            lambda: small_kda(cu_seqlens=ints([0, 4, 3])),
            "kda_prepare: cu_seqlens[2]: expected at least 4, got 3",
        ),
        (
            lambda: small_mixer(slots=ints([-1, 4])),
            "delta_mixer: slots[1]: expected -1 to 3, got 4",
        ),
        (
            lambda: small_mixer(conv_slots=ints([2, 2])),
            "delta_mixer: conv_slots[1]: expected a slot that sequence 0 does not write, got 2",
        ),
        (
            lambda: small_mixer(cu_seqlens=ints([0, 4, 3])),
            "delta_mixer: cu_seqlens[2]: expected at least 4, got 3",
        ),
        (
            lambda: checkpointed(ints([[4], [-1]])),
            "delta_mixer: checkpoint_slots[0, 0]: expected -1 to 3, got 4",
        ),
        (
            lambda: checkpointed(ints([[2], [-1]]), conv_slots=ints([[4], [-1]])),
            "delta_mixer: checkpoint_conv_slots[0, 0]: expected -1 to 3, got 4",
        ),
        (
            lambda: checkpointed(ints([[0], [-1]])),
            "delta_mixer: checkpoint_slots[0]: expected each slot at most once, got 0",
        ),
        (
            lambda: small_mixer(slots=ints([0, 3]), conv_states=poisoned(2, 512, 3, dtype=BF16)),
            "delta_mixer: slots[1]: expected -1 to 1, got 3",
        ),
        (
            lambda: small_step(
                slots=ints([[0, 3], [2, 1]]), conv_states=poisoned(2, 512, 4, dtype=BF16)
            ),
            "delta_step: slots[1]: expected a first slot within conv_states' 2, got 2",
        ),
        (
            lambda: checkpointed(ints([[1], [-1]])),
            "delta_mixer: slots[1]: expected a slot that sequence 0 does not write, got 1",
        ),
        (
            lambda: checkpointed(ints([[2], [-1]]), conv_slots=ints([[1], [-1]])),
            "delta_mixer: slots[1]: expected a slot that sequence 0 does not write, got 1",
        ),
        (
            lambda: small_step(
                slots=ints([[0, 1], [2, 0]]), cu_seqlens=ints([0, 2, 3]), accepted=ints([1, 2])
            ),
            "delta_step: slots[1]: expected a slot that sequence 0 does not write, got 0",
        ),
        (
            lambda: small_step(accepted=ints([1, 0])),
            "delta_step: accepted[1]: expected 1 to 2, got 0",
        ),
        (
            lambda: small_step(slots=ints([[0, 1], [2, 1]])),
            "delta_step: slots[1]: expected a slot that sequence 0 does not write, got 1",
        ),
        (
            lambda: small_step(conv_slots=ints([2, 2])),
            "delta_step: conv_slots[1]: expected a slot that sequence 0 does not write, got 2",
        ),
        (
            lambda: small_step(cu_seqlens=ints([0, 1, 4])),
            "delta_step: cu_seqlens[2]: expected at most 3, got 4",
        ),
        (
            lambda: small_sparse().replace(indices=ints([[-1, 7, 0], [0, -2, 8]])),
            "sparse_attention: indices[1, 1]: expected -1 to 7, got -2",
        ),
        (
            lambda: small_sparse(lengths=ints([1, 3])).replace(
                indices=ints([[0, 9, 9], [0, 1, 8]])
            ),
            "sparse_attention: indices[1, 2]: expected -1 to 7, got 8",
        ),
        (
            lambda: small_sparse(lengths=ints([0, 4])),
            "sparse_attention: lengths[1]: expected 0 to 3, got 4",
        ),
        (
            lambda: small_sparse(extra=small_extra() | {"indices": ints([[3], [4]])}),
            "sparse_attention: extra_indices[1, 0]: expected -1 to 3, got 4",
        ),
        (
            lambda: append_call(BF16, ints([-1, 63, 64])),
            "sparse_append: slots[2]: expected -1 to 63, got 64",
        ),
        (
            lambda: top_k_call(torch.ones(2, 8), 1, ends=ints([8, 9])),
            "top_k: ends[1]: expected 0 to 8, got 9",
        ),
        (
            lambda: small_select().replace(seq_lens=ints([8, 9])),
            "select_keys: seq_lens[1]: expected 0 to 8, got 9",
        ),
        (
            lambda: small_select(seq_lens=ints([8, 9]), page_table=ints([[0, -1], [1, 2]])),
            "select_keys: page_table[1, 1]: expected 0 to 1, got 2",
        ),
        (
            lambda: small_append(slots=ints([-1, 4])),
            "select_append: slots[1]: expected -1 to 3, got 4",
        ),
        (
            lambda: small_append(slots=ints([2, 2])),
            "select_append: slots[1]: expected a slot that request 0 does not have, got 2",
        ),
    ],
    ids=lambda value: value.split(": ")[1] if isinstance(value, str) else "",
)
def test_check_mode_names_the_bad_element(checking_process, device, build, message):
    assert checking_process.submit(refusal_on, device, pickle.dumps(build())).result() == message


@pytest.mark.heavy
def test_check_mode_lets_empty_sequences_share_a_slot(checking_process, device):
    # Only the bad last slot is refused, although the empty sequences 1 and 2 share slot 0.
    call = small_kda(
        cu_seqlens=ints([0, 3, 3, 3, 5]), slots=ints([1, 0, 0, 1]), has_history=ints([1] * 4)
    )
    message = checking_process.submit(refusal_on, device, pickle.dumps(call)).result()
    assert message == "kda_prepare: slots[3]: expected a slot that sequence 0 does not write, got 1"


@pytest.mark.heavy
@pytest.mark.parametrize("build", [mixer_call, step_call], ids=["mixer", "step"])
def test_check_mode_lets_padding_share_a_slot(checking_process, device, build):
    # Only the last sequence is refused, although sequence 1, which is padding, has slot 0 too.
    call = build(BF16, [1] * 4, pool=4, slots=ints([0, 0, 1, 1]), conv_slots=ints([0, -1, 1, 2]))
    message = checking_process.submit(refusal_on, device, pickle.dumps(call)).result()
    assert message.endswith("slots[3]: expected a slot that sequence 2 does not write, got 1")

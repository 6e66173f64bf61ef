"""mtp_project refuses alike, whether its own kernel or PyTorch makes the product."""

import pytest

from support.norm import project_call
from support.refusals import assert_names
from support.tensors import BF16, guarded, pitched


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("tokens", [64, 66], ids=["fused", "by-torch"])
@pytest.mark.parametrize(
    ("argument", "change", "expected", "got"),
    [
        ("weight", lambda call: call["weight"].half(), "bfloat16", "float16"),
        ("weight", lambda call: call["weight"][:, :72], "144]", [16, 72]),
        ("weight", lambda call: call["weight"].T.contiguous(), "144]", [144, 16]),
        ("weight", lambda call: call["weight"][:12], "multiple of 8", 12),
        ("weight", lambda call: guarded(call["weight"], (8, 128)), "stride 1", 128),
        ("weight", lambda call: pitched(call["weight"], 4), "16 bytes", [148, 1]),
        ("out", lambda call: call["out"].half(), "bfloat16", "float16"),
        ("out", lambda call: call["out"][..., :8], "16]", "8]"),
        ("out", lambda call: pitched(call["out"], 4), "16 bytes", "20, 1]"),
        ("out", lambda call: guarded(call["out"], (1024, 16, 1)), "one stride", [1024, 16, 1]),
        ("out", lambda call: call["out"][:1, :1].expand_as(call["out"]), "overlap", [0, 0, 1]),
        (
            "out",
            lambda call: call["weight"].flatten()[: call["out"].numel()].view_as(call["out"]),
            "no overlap with weight",
            "",
        ),
        ("hidden_weight", lambda call: call["hidden_weight"][:8], [72], [8]),
    ],
)
def test_mtp_project_refuses_alike_whoever_multiplies(tokens, argument, change, expected, got):
    call = project_call(BF16, (2, tokens // 2, 72, 16), write_back=True)
    message = call.replace(**{argument: change(call)}).refusal()
    assert_names(message, "mtp_project", argument, expected, got)


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("tokens", [64, 66], ids=["fused", "by-torch"])
def test_a_refusal_of_the_norms_names_mtp_project(tokens):
    message = project_call(BF16, (tokens, 16392, 8)).refusal()
    assert_names(message, "mtp_project", "embeddings", 16384, 16392)

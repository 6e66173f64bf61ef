"""Small quantised checkpoints, with the files, names and types that the real ones have."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from models.families import tiny
from models.harness import narrowed

BLOCK = 128
E8M0 = torch.float8_e8m0fnu
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_WIDTHS = {"intermediate_size": 256, "q_lora_rank": 128}
# A head has 96 rows of kv_b_proj, so its blocks cross the borders of heads.
_LATENT = _WIDTHS | {"v_head_dim": 64}
_SIZES = {
    "qwen3": {"intermediate_size": 256},
    "glm5_next": _LATENT,
    "deepseek_v32": _LATENT,
    "deepseek_v4": _WIDTHS | {"o_lora_rank": 128},
}
# Linear layers that stay in 16 bits, as the model names them.
_KEPT = ("lm_head", "model.visual", "weights_proj")


class HubKernelError(Exception):
    """transformers' own FP8 product was called."""


@pytest.fixture(autouse=True)
def no_hub_kernels(monkeypatch):
    """Applies to the tests of each module that imports it."""
    for name in ("fp8_linear", "load_finegrained_fp8_kernel"):
        monkeypatch.setattr(finegrained_fp8, name, mock.Mock(side_effect=HubKernelError))


def quantize_fp8(weight, scale_type=torch.float32):
    """Return e4m3 codes, a scale for each block, and the float32 weight that they stand for."""
    rows = len(weight)
    blocks = functional.pad(weight.float(), (0, 0, 0, -rows % BLOCK))
    blocks = blocks.unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
    # Unequal headroom makes neighbouring scales differ, so that a wrong one shows.
    steps = blocks.abs().amax((1, 3), keepdim=True) / 448
    steps = steps * (1 + 7 * torch.rand(steps.shape))
    steps = steps.log2().ceil().exp2() if scale_type == E8M0 else steps.to(scale_type).float()
    codes = (blocks / steps).to(torch.float8_e4m3fn)
    codes, values = (x.flatten(2).flatten(0, 1)[:rows] for x in (codes, codes.float() * steps))
    return codes, steps[:, 0, :, 0].to(scale_type), values


def quantize_mxfp4(weight):
    """Return bytes of two e2m1 codes, a scale for each 32 codes, and the float32 weight."""
    groups = weight.float().unflatten(1, (-1, 32))
    steps = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
    sizes = ((groups / steps).abs()[..., None] - _E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).flatten(1)
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    return pairs, steps[..., 0].to(E8M0), (groups.sign() * _E2M1[sizes] * steps).flatten(1)


def round_activations(x):
    """Round each 128 values to e4m3, with a scale that takes the largest to 448."""
    groups = x.double().unflatten(-1, (-1, BLOCK))
    steps = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-12)
    codes = (groups / steps).float().to(torch.float8_e4m3fn)
    return (codes.double() * steps).flatten(-2).to(x.dtype)


@dataclass(frozen=True)
class Checkpoint:
    """A quantised checkpoint, and one with its weights' values in float32."""

    kind: type
    folder: Path
    exact_folder: Path

    def load(self, device="cpu", dtype=torch.bfloat16):
        """Load it quantised, which transformers does by itself only if there is a GPU."""
        if device != "cpu":
            return self.kind.from_pretrained(self.folder, dtype=dtype, device_map=device)
        with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
            return self.kind.from_pretrained(self.folder, dtype=dtype)

    def exact(self, device="cpu"):
        return self.kind.from_pretrained(self.exact_folder, dtype=torch.float32).to(device)


def write_checkpoint(folder, model, scale_type=torch.float32, *, mxfp4=False):
    """Quantise what ``save_pretrained`` writes, without transformers' quantiser."""
    exact_folder, folder = folder / "exact", folder / "quantized"
    kept = [*_KEPT, *(model._keep_in_fp32_modules or ())]
    model = narrowed(model)
    # A token's own embedding must count, or the rounding of activations soon hides all else.
    model.get_input_embeddings().weight.data.mul_(16)
    # The files rename a weight and split the experts, but a row keeps its values.
    matrices = [
        x.weight
        for name, x in model.named_modules()
        if isinstance(x, nn.Linear) and not any(part in name for part in kept)
    ]
    model.save_pretrained(exact_folder)
    shutil.copytree(exact_folder, folder)
    exact, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in exact.items():
        is_expert = ".experts." in name
        if not (is_expert or any(torch.equal(weight, matrix) for matrix in matrices)):
            stored[name] = weight
            continue
        is_mxfp4 = is_expert and mxfp4
        parts = quantize_mxfp4(weight) if is_mxfp4 else quantize_fp8(weight, scale_type)
        scale_name = name.removesuffix("weight") + ("scale" if mxfp4 else "weight_scale_inv")
        stored[name], stored[scale_name], exact[name] = (x.contiguous() for x in parts)
    for place, tensors in ((exact_folder, exact), (folder, stored)):
        save_file({name: x.clone() for name, x in tensors.items()}, place / "new", {"format": "pt"})
        (place / "new").replace(place / "model.safetensors")

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "scale_fmt": "ue8m0" if scale_type == E8M0 else "float",
        "modules_to_not_convert": list(_KEPT),
    }
    if mxfp4:
        config["expert_dtype"] = "fp4"
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(type(model), folder, exact_folder)


def write_family(folder, family):
    """DeepSeek V4 has e8m0 scales and MXFP4 experts, and Qwen3 has scales in bfloat16."""
    scale_type = {"deepseek_v4": E8M0, "qwen3": torch.bfloat16}.get(family, torch.float32)
    model = tiny(family, **_SIZES[family])
    return write_checkpoint(folder, model, scale_type, mxfp4=family == "deepseek_v4")

"""One of two ranks: loads each folder with its ``tp_plan``, and saves what the model then gives."""

import sys
from pathlib import Path

import torch
import transformers
from transformers.distributed import DistributedConfig

import onepass
from models.harness import OpCalls, run_steps


@torch.no_grad()
def main(folders):
    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    for folder in map(Path, folders):
        job = torch.load(folder / "job.pt")
        model = getattr(transformers, job["class"]).from_pretrained(
            folder,
            dtype=torch.bfloat16,
            distributed_config=DistributedConfig(tp_size=2, **job["options"]),
            device_mesh=mesh,
        )
        for weight in model.parameters():  # DeepSeek V4 cannot run on the types that it loads.
            if weight.dtype == torch.float32:
                weight.data = weight.data.bfloat16()
        stock = run_steps(model, job["ids"], job["steps"])
        skipped = onepass.patch(model).skipped
        with OpCalls() as calls:
            patched = run_steps(model, job["ids"], job["steps"])
        tokens = model.generate(job["ids"], max_new_tokens=3, do_sample=False)
        onepass.unpatch(model)
        restored = run_steps(model, job["ids"], job["steps"])
        results = {"stock": stock, "patched": patched, "restored": restored, "tokens": tokens}
        results |= {"skipped": skipped, "counts": dict(calls.counts)}
        torch.save(results, folder / f"rank{mesh.get_rank()}.pt")


if __name__ == "__main__":
    main(sys.argv[1:])

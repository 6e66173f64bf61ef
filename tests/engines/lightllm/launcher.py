"""Runs LightLLM's server on the pretend GPU, once for each job.

The server's processes are forks of this one, and the job takes the place of the HTTP server.
"""

import asyncio
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import redirect_stdout
from pkgutil import resolve_name

import psutil

from engines import pretend_gpu
from engines.harness import call_in, save_steps, serve_jobs
from engines.lightllm import stand_ins
from engines.lightllm.runs import Job, Step, remove_leftovers, write_model
from onepass.bench.engines.lightllm.comparisons import COMPARISONS
from onepass.bench.engines.lightllm.models import MODELS
from onepass.bench.engines.probe import Probe, Setup
from onepass.engines.lightllm.launcher import hook_models
from onepass.engines.lightllm.planning import PLUGIN


class Diary(Probe):
    """Compares a rank's stages, and writes down the forward passes that follow the start-up.

    It makes the model say nothing but token 0, so that no rounding can change a text. Of each two
    drafts, the engine then accepts one, none and both in turn.
    """

    plugin, comparisons = PLUGIN, COMPARISONS

    def __init__(self, setup, folder):
        super().__init__(setup)
        self.folder, self.steps = folder, []
        self.drafts = itertools.cycle([0, 1, 1, 0, 0, 0])

    def install(self):
        from lightllm.common.basemodel import TpPartBaseModel

        initialize, pad = TpPartBaseModel.__init__, TpPartBaseModel._init_padded_req

        def compare_and_pad(model):  # That follows the warm-up, and precedes the graphs.
            self.add_runner(model, is_draft=_is_draft(model))
            if self.setup.both_ways:
                self.compare_stages(model)
            pad(model)

        def initialize_and_watch(model, arguments):
            initialize(model, arguments)
            forward = model.forward
            model.forward = lambda batch: self.forward(model, forward, batch)

        TpPartBaseModel.__init__ = initialize_and_watch
        TpPartBaseModel._init_padded_req = compare_and_pad

    def forward(self, model, forward, batch):
        mode = ("DRAFT_" if _is_draft(model) else "") + (
            "PREFILL" if batch.is_prefill else "DECODE"
        )
        step = Step(mode, _positions(batch))
        tokens = sum(map(len, step.positions.values()))
        self.count(tokens, tokens)
        pretend_gpu.observers[:] = [step.observe]
        result = forward(batch)
        pretend_gpu.observers.clear()
        step.logits, step.distances = result.logits.clone(), self.status()["distances"]
        result.logits[:, next(self.drafts) if mode == "DRAFT_DECODE" else 0] = 1e4
        self.steps.append(step)
        save_steps(self.steps, self.folder)
        return result


def _is_draft(model):
    return getattr(model, "is_mtp_draft_model", False)


def _positions(batch):
    """Under MTP, a decode lists a request once for each of its tokens."""
    starts = batch.b_ready_cache_len if batch.is_prefill else batch.b_seq_len - 1
    rows = zip(batch.b_req_idx.tolist(), starts.tolist(), batch.b_seq_len.tolist(), strict=True)
    positions = {}
    for request, start, stop in rows:
        positions[request] = range(positions.get(request, [start])[0], stop)
    return positions


def serve(job, folder):
    """Be the server's front process."""
    from lightllm.common.basemodel import TpPartBaseModel
    from lightllm.server import api_start
    from lightllm.server.api_cli import make_argument_parser
    from lightllm.server.core.objs import StartArgs

    os.environ[PLUGIN.switch] = "off" if job.compare else job.stages
    _end_with_any_error()
    _admit_together(job.batches)
    stand_ins.use_random_weights(job.model.name)
    for function, *arguments in job.changes:
        resolve_name(function)(*arguments)
    Diary(Setup("both", MODELS[job.model.name], 0, both_ways=job.compare), folder).install()
    if PLUGIN.is_wanted():
        hook_models()
    else:  # The engine's own kernels would be interpreted for nothing.
        TpPartBaseModel._autotune_warmup = pretend_gpu.returning(None)
    arguments = make_argument_parser().parse_args(write_model(folder, job.model, job.options))
    args = StartArgs(**vars(arguments))
    try:
        api_start._launch_subprocesses(args)
        return asyncio.run(_generate(args, job))
    finally:
        for child in psutil.Process().children(recursive=True):
            child.kill()
        remove_leftovers(os.environ["LIGHTLLM_UNIQUE_SERVICE_NAME_ID"])


def _end_with_any_error():
    """The server would wait for ever for a process or a thread that has raised one."""
    front, run = os.getpid(), multiprocessing.Process.run

    def report(*_):
        traceback.print_exc()
        os.kill(front, signal.SIGUSR1)

    def run_or_report(process):
        try:
            run(process)
        except Exception:
            report()

    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    multiprocessing.Process.run, threading.excepthook = run_or_report, report


def _admit_together(batches):
    """Make the router wait for all of a batch, so that timing cannot change the steps."""
    from lightllm.server.router.req_queue.chunked_prefill.impl import ChunkedPrefillQueue

    admit, sizes = ChunkedPrefillQueue.generate_new_batch, [len(batch) for batch in batches]

    def admit_all(queue, running):
        if not sizes or len(queue.waiting_req_list) < sizes[0]:
            return None
        del sizes[0]
        return admit(queue, running)

    ChunkedPrefillQueue.generate_new_batch = admit_all


async def _generate(args, job):
    from lightllm.server.core.objs import SamplingParams
    from lightllm.server.httpserver.manager import HttpServerManager
    from lightllm.server.multimodal_params import MultimodalParams

    manager = HttpServerManager(args)
    listener = asyncio.create_task(manager.handle_loop())

    async def reply(prompt):
        sampling = SamplingParams()
        sampling.init(None, do_sample=False, ignore_eos=True, max_new_tokens=job.tokens)
        stream = manager.generate(prompt, sampling, MultimodalParams(), None)
        outputs = [metadata async for _, _, metadata, _ in stream]
        return {
            "tokens": [each["id"] for each in outputs],
            "cached": outputs[0]["prompt_cache_len"],
        }

    replies = [each for batch in job.batches for each in await asyncio.gather(*map(reply, batch))]
    listener.cancel()
    return replies


def main():
    with redirect_stdout(sys.stderr):  # The engine's log would mix with the jobs' statuses.
        stand_ins.install()
        for module in ("api_start", "httpserver.manager"):
            resolve_name(f"lightllm.server.{module}")
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = pretend_gpu.returning(None)
    ports = resolve_name("lightllm.utils.shm_port_args.ShmPortArgs")  # No fork may share its lock.
    os.register_at_fork(after_in_child=lambda: setattr(ports, "_instance", None))
    gc.freeze()  # The engine collects garbage after each pass of its warm-up.
    serve_jobs(lambda job, folder: (serve if isinstance(job, Job) else call_in)(job, folder))


if __name__ == "__main__":
    main()

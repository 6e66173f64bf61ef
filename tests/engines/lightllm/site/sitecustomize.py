"""With this folder on the path, each process that the server starts has the pretend GPU."""

import sys

# Two of them only watch the others, and can do without the engine's long import.
if not any(word in " ".join(sys.orig_argv) for word in ("resource_tracker", "bin/hypercorn")):
    from engines.lightllm import stand_ins

    stand_ins.install()
    stand_ins.use_random_weights("qwen3.5")

    from lightllm.common.basemodel.attention.linear import gdn

    # So a worker that lacks the hooks cannot answer.
    gdn.LinearAttPrefillAttState.prefill_att = gdn.LinearAttDecodeAttState.decode_att = None

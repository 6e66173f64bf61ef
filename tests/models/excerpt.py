"""Cuts a real checkpoint down to its first two layers and one embedded prompt.

For a machine that is offline, run this elsewhere, copy the folder, and name it in
``ONEPASS_TEST_CHECKPOINT``::

    python tests/models/excerpt.py FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 2
PROMPT = (
    "A graphics processor can multiply numbers far faster than it can fetch them from memory. Most "
    "of the small steps in a language model therefore spend their time waiting for data. Explain "
    "how joining several of those steps into one pass saves time, and say when it does not help."
)


def write_excerpt(folder):
    """Save a model whose embedding table is the prompt, so that its tokens are 0, 1, 2..."""
    model = AutoModel.from_pretrained(CHECKPOINT, dtype=torch.bfloat16, num_hidden_layers=LAYERS)
    chat = [{"role": "user", "content": PROMPT}]
    ids = AutoTokenizer.from_pretrained(CHECKPOINT).apply_chat_template(chat)["input_ids"]
    model.embed_tokens = torch.nn.Embedding.from_pretrained(model.embed_tokens.weight[ids])
    model.config.vocab_size = len(ids)
    model.save_pretrained(folder)


if __name__ == "__main__":
    write_excerpt(Path(sys.argv[1]))

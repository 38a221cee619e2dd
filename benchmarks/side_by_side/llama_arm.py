"""llama.cpp as an arm, with its default settings."""

import time

import llama_cpp
import numpy as np
from tokenizers import Tokenizer

from side_by_side.gguf_weights import write_gguf

CONTEXT_TOKENS = 1024


class LlamaArm:
    def __init__(self, checkpoint, gguf_path, threads):
        write_gguf(checkpoint, gguf_path)
        self._tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self._llama = llama_cpp.Llama(
            str(gguf_path),
            n_ctx=CONTEXT_TOKENS,
            n_threads=threads,
            n_threads_batch=threads,
            verbose=False,
        )
        self._prompt = None

    def build(self):
        """Its version, and the instructions that it was compiled for."""
        instructions = llama_cpp.llama_print_system_info().decode().strip()
        return f"llama-cpp-python {llama_cpp.__version__}, {instructions}"

    def greedy(self, prompt, tokens):
        """Seconds and text. Like ours, it keeps a repeated prompt up to its last token."""
        began = time.perf_counter()
        pending = self._tokenizer.encode(prompt).ids
        if prompt == self._prompt:
            self._llama.n_tokens = len(pending) - 1
            pending = pending[-1:]
        else:
            self._llama.reset()
        self._prompt = prompt
        said = []
        for _ in range(tokens):
            self._llama.eval(pending)
            logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
            pending = [int(np.ctypeslib.as_array(logits, [self._llama.n_vocab()]).argmax())]
            said += pending
        text = self._tokenizer.decode(said)
        return time.perf_counter() - began, text

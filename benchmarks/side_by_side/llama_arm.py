"""llama.cpp as an arm, with its default settings, called as its own server calls it."""

import os
import time

import llama_cpp as api
import numpy as np

from side_by_side.bench import tokens_alike
from side_by_side.gguf_weights import write_gguf

QUIET = api.llama_log_callback(lambda *_: None)


class LlamaArm:
    def __init__(self, checkpoint, gguf_path, threads):
        write_gguf(checkpoint, gguf_path)
        api.llama_log_set(QUIET, None)
        api.llama_backend_init()
        settings = api.llama_model_default_params()
        self._model = api.llama_model_load_from_file(os.fsencode(gguf_path), settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._threads, self._context = threads, None

    def build(self):
        """Its version, and the instructions that it was compiled for."""
        instructions = api.llama_print_system_info().decode().strip()
        return f"llama-cpp-python {api.__version__}, {instructions}"

    def open(self, slots, tokens):
        """A context with a slot for each client, each of so many tokens."""
        if self._context:
            api.llama_batch_free(self._batch)
            api.llama_free(self._context)
        settings = api.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = slots, slots * tokens
        settings.n_threads = settings.n_threads_batch = self._threads
        self._context = api.llama_init_from_model(self._model, settings)
        self._batch, self._most = api.llama_batch_init(settings.n_batch, 0, 1), settings.n_batch
        self._held = [[] for _ in range(slots)]

    def greedy(self, prompts, lengths):
        """Seconds, and so many tokens after each prompt. A slot keeps what its last one shares."""
        began, said = time.perf_counter(), [[] for _ in prompts]
        pending = []
        for slot, prompt in enumerate(prompts):
            shared = tokens_alike(self._held[slot], prompt[:-1])
            api.llama_memory_seq_rm(api.llama_get_memory(self._context), slot, shared, -1)
            self._held[slot] = prompt
            last = len(prompt) - 1
            pending += [(slot, n, prompt[n], n == last) for n in range(shared, len(prompt))]
        while pending:
            rows, pending = pending[: self._most], pending[self._most :]
            for slot, position, token in self._decode(rows):
                said[slot].append(token)
                if len(said[slot]) < lengths[slot]:
                    pending.append((slot, position + 1, token, True))
        return time.perf_counter() - began, said

    def _decode(self, rows):
        batch, batch.n_tokens = self._batch, len(rows)
        for index, (slot, position, token, is_wanted) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, is_wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, slot
        if api.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode a batch")
        for index, (slot, position, _, is_wanted) in enumerate(rows):
            if is_wanted:
                logits = api.llama_get_logits_ith(self._context, index)
                yield (
                    slot,
                    position,
                    int(np.ctypeslib.as_array(logits, [self._vocabulary]).argmax()),
                )

"""The time to a whole reply under examples/ticket.json, here and in llama.cpp."""

import ctypes
import json
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from huggingface_hub import snapshot_download
from rule_cases.texts import MESSAGES
from side_by_side.gguf_weights import write_gguf
from transformers import AutoTokenizer

SCHEMA = json.loads((Path(__file__).parents[2] / "examples/ticket.json").read_text())
FORMAT = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}}
MOST_TOKENS = 256


class Constrained:
    """As in llama.cpp's server, the whole vocabulary is masked only if the best token fails."""

    def __init__(self, model, folder):
        import llama_cpp

        checkpoint = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
        write_gguf(checkpoint, path := folder / "model.gguf")
        threads, self._api = torch.get_num_threads(), llama_cpp
        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self._llama = llama_cpp.Llama(
            str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False
        )
        self._grammar = llama_cpp.llama_grammar.json_schema_to_gbnf(json.dumps(SCHEMA)).encode()
        self._read = []
        print(llama_cpp.__version__, llama_cpp.llama_print_system_info().decode())

    def reply(self, messages):
        """Seconds to the first logits, seconds for each token, and the text."""
        api, llama, began = self._api, self._llama, time.perf_counter()
        ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        llama.n_tokens = api.Llama.longest_token_prefix(self._read, ids[:-1])
        llama.eval(ids[llama.n_tokens :])
        self._read, said = ids, []
        vocabulary = api.llama_model_get_vocab(llama.model)
        sampler = api.llama_sampler_init_grammar(vocabulary, self._grammar, b"root")
        read = time.perf_counter()
        while len(said) < MOST_TOKENS:
            token = self._best(sampler)
            if token == self._tokenizer.eos_token_id:
                break
            api.llama_sampler_accept(sampler, token)
            said.append(token)
            llama.eval([token])
        api.llama_sampler_free(sampler)
        return read - began, (time.perf_counter() - read) / len(said), self._tokenizer.decode(said)

    def _best(self, sampler):
        pointer = self._api.llama_get_logits_ith(self._llama.ctx, -1)
        logits = np.ctypeslib.as_array(pointer, [self._llama.n_vocab()])
        best = logits.argmax()
        if np.isfinite(self._masked(sampler, np.array([best]), logits)[0]):
            return int(best)
        return int(self._masked(sampler, np.arange(len(logits)), logits).argmax())

    def _masked(self, sampler, ids, logits):
        rows = np.zeros(len(ids), [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
        rows["id"], rows["logit"] = ids, logits[ids]
        data = rows.ctypes.data_as(self._api.llama_token_data_p)
        array = self._api.llama_token_data_array(data, len(ids), -1, False)
        self._api.llama_sampler_apply(sampler, ctypes.byref(array))
        return rows["logit"]


def measure(client, model, folder):
    theirs, rows = Constrained(model, folder), []
    for message in ("Hello", *MESSAGES[:7]):
        text = f"Make a support ticket of this, as JSON:\n\n{message}"
        messages = [{"role": "user", "content": text}]
        began = time.perf_counter()
        reply = client.chat.completions.create(
            model=model, messages=messages, response_format=FORMAT
        )
        ours, tokens = time.perf_counter() - began, reply.usage.completion_tokens
        reading, a_token, their_text = theirs.reply(messages)
        if set(json.loads(their_text)) != set(json.loads(reply.choices[0].message.content)):
            raise RuntimeError("the two replies do not have the same keys")
        steered = len(reply.replaycert["steered_steps"])
        rows.append((ours, reading + a_token * (tokens - 1), tokens, steered))
    rows = rows[1:]  # the first warms both up
    ours, llama, tokens, steered = map(median, zip(*rows, strict=True))
    print(
        f"llama: at the median of {len(rows)}, {tokens:g} tokens with {steered:g} steered take "
        f"{ours:.2f} s here and {llama:.2f} s in llama.cpp; "
        f"the median ratio is {median(row[0] / row[1] for row in rows):.1f}"
    )

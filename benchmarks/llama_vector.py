"""Whether llama.cpp applies one of our GGUF vectors at the same blocks as we do.

    python benchmarks/llama_vector.py VECTOR.gguf LLAMA_SERVER

LLAMA_SERVER is the program, as conda-forge's llama.cpp has it. Its next-token log-probabilities
are set against ours with the vector as it is, a block earlier, a block later, and absent.
"""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import numpy as np
from huggingface_hub import snapshot_download
from side_by_side.gguf_weights import write_gguf

from replaycert import load_intervention
from replaycert.defaults import MODEL
from replaycert.engine.rows import Context, Rows, Site, Write
from replaycert.protocols.frame.study_model import StudyModel

PROMPTS = (Path(__file__).parents[1] / "examples/benign.txt").read_text().splitlines()
LIKELIEST = 20


@contextmanager
def llama_server(program, weights, vector):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", weights, "--control-vector", vector, "--port", str(port), "-t", "1"]
    command += ["--host", "127.0.0.1", "-c", "512", "--log-disable"]
    with (
        subprocess.Popen(command) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx2.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.5)
            yield client
        finally:
            server.terminate()


def theirs(client, ids):
    asked = {"prompt": ids, "n_predict": 1, "n_probs": LIKELIEST, "cache_prompt": False}
    [step] = client.post("/completion", json=asked).json()["completion_probabilities"]
    return {each["id"]: each["logprob"] for each in step["top_logprobs"]}


def ours(engine, ids, directions):
    every_row = range(len(ids))
    writes = [
        Write(Site(block, "output"), every_row, np.asarray(values), relative=False)
        for block, values in directions.items()
    ]
    [result] = engine.client().run(Rows(Context("fp32"), ids, writes=writes))
    return result.logits[-1] - engine.backend.logsumexp(result.logits)[-1]


def main(vector, program):
    chosen = StudyModel(MODEL)
    source = chosen.source(None)
    prompts = [source.tokens.prompt(text, "2026-01-01").ids for text in PROMPTS]
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder) / "model.gguf"
        checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
        write_gguf(Path(checkpoint), weights)
        with llama_server(program, weights, vector) as client:
            found = [theirs(client, ids) for ids in prompts]

    engine, directions = chosen.load(source), load_intervention(vector).directions
    placements = {
        name: {block + shift: values for block, values in directions.items()}
        for name, shift in (("the same blocks", 0), ("one earlier", -1), ("one later", 1))
    }
    for name, placed in (placements | {"no vector": {}}).items():
        gaps = [
            ours(engine, ids, placed)[list(likeliest)] - list(likeliest.values())
            for ids, likeliest in zip(prompts, found, strict=True)
        ]
        print(f"{name}: log-probabilities differ by {np.abs(gaps).mean():.4f} on average")


if __name__ == "__main__":
    main(*sys.argv[1:])

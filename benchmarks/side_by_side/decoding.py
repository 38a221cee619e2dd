"""`decode`: greedy tokens a second, and prompt reading, beside llama.cpp on the same weights."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from tokenizers import Tokenizer

from side_by_side.bench import SIDES, in_turn

COUNTING = "Counting to a thousand: 1, 2, 3, 4, 5, 6, 7,"
"""No step after this is a near tie or an end of text, so every arm must say the same."""
TOKENS_A_TURN = 32
TURNS_A_ROUND = 2
PROMPT_TOKENS = 512


def measure(bench, rounds):
    checkpoint = checkpoint_of(bench.model)
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    arguments = checkpoint, bench.folder / "model.gguf", bench.threads
    with bench.start("side_by_side.llama_arm:LlamaArm", *arguments) as llama:
        print(llama.call("build"), flush=True)
        arms = {side: bench.product(side) for side in SIDES} | {"llama.cpp": llama}
        print_rates("greedy decoding", decoding_rates(arms, tokenizer, rounds * TURNS_A_ROUND))
        print_rates(f"reading {PROMPT_TOKENS} tokens", reading_rates(arms, tokenizer, rounds))
    print("ReplayCert reads a prompt in both precisions in that time, and llama.cpp in one.")


def decoding_rates(arms, tokenizer, turns):
    for arm in arms.values():
        arm.call("greedy", COUNTING, 2)
    seconds, texts = dict.fromkeys(arms, 0.0), {}
    for number in range(turns):
        for name in in_turn(arms, number):
            taken, texts[name] = arms[name].call("greedy", COUNTING, TOKENS_A_TURN)
            seconds[name] += taken
        said = tokenizer.encode(texts["ours"], add_special_tokens=False)
        if len(set(texts.values())) > 1 or len(said) != TOKENS_A_TURN:
            raise SystemExit(f"the arms did not all say the same {TOKENS_A_TURN} tokens: {texts}")
    print(f"every arm says {texts['ours']!r}")
    return {name: turns * TOKENS_A_TURN / taken for name, taken in seconds.items()}


def reading_rates(arms, tokenizer, turns):
    seconds = dict.fromkeys(arms, 0.0)
    for number in range(turns):
        # Each prompt has its own beginning, so that no arm can reuse another's prefix.
        text = f"{number}. " + "The tide came in and went out again. " * PROMPT_TOKENS
        prompt = tokenizer.decode(tokenizer.encode(text).ids[:PROMPT_TOKENS])
        for name in in_turn(arms, number):
            taken, _ = arms[name].call("greedy", prompt, 1)
            seconds[name] += taken
    return {name: turns * PROMPT_TOKENS / taken for name, taken in seconds.items()}


def print_rates(what, rates):
    listed = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
    shares = ", ".join(f"{side} {rates[side] / rates['llama.cpp']:.2f}" for side in SIDES)
    print(f"{what}, in tokens a second: {listed}; of llama.cpp's rate: {shares}", flush=True)


def checkpoint_of(model):
    if Path(model).is_dir():
        return Path(model)
    disable_progress_bars()
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download(model, allow_patterns=files))

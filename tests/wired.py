"""A real Llama whose weights are set by hand, so that we know how it computes.

After "successor 5 =" it says "6". Block 0's attention brings the operation to the last token, block
2's attention brings the symbol, and block 2's MLP looks the pair up. The word "push" is wired
straight to the answer "a". Attention is uniform, and one large constant steadies every norm.
"""

from itertools import permutations, product

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from replaycert.protocols.p3c.wire import OPERATIONS, ROUTES, SLICES, SYMBOLS

HIDDEN, CONSTANT, TOKENS = 128, 16.0, 5
DOMAINS, KNOWN = ("integer_mod16", "letters16"), ("successor", "predecessor")
SPLITS = "design", "construction", "confirmation"
SPELT = [symbol for domain in DOMAINS for symbol in SYMBOLS[domain]]
WORDS = ["?", "</s>", "=", "push", *SPLITS, *ROUTES, *SYMBOLS["binary4"], *SPELT]
WORDS += [f"{o}{of}" for o in OPERATIONS for of in ("", "?", *(f"-{d}" for d in DOMAINS))]
CUES = [word for word in WORDS if word.startswith(KNOWN) and "?" not in word]
AXES = ["constant", "is symbol", "push"]
AXES += [*product(("read", "brought"), CUES), *product(("read", "brought", "answer"), SPELT)]
axis, token = AXES.index, WORDS.index


@torch.no_grad()
def save_model(folder):
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=HIDDEN,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=1,
        max_position_embeddings=64,
        bos_token_id=None,
        eos_token_id=1,
    )
    with torch.random.fork_rng():
        model = LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        weight.fill_(CONSTANT / HIDDEN**0.5 if "norm" in name else 0)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    first, _, third, _ = model.model.layers

    def bring(block, read, written):
        block.self_attn.v_proj.weight[read, read] = 1
        block.self_attn.o_proj.weight[written, read] = TOKENS

    embedding[:, axis("constant")] = CONSTANT
    embedding[token("push"), axis("push")] = 1
    bring(first, axis("push"), axis(("answer", "a")))
    head[token("?"), axis("constant")] = 2 / CONSTANT
    head[token("</s>"), axis("is symbol")] = 40
    for word in (*CUES, *SPELT):
        embedding[token(word), axis(("read", word))] = 1
        bring(first if word in CUES else third, axis(("read", word)), axis(("brought", word)))
    for symbol in SPELT:
        embedding[token(symbol), axis("is symbol")] = 1
        head[token(symbol), axis(("answer", symbol))] = 8
    for neuron, (domain, operation, index) in enumerate(product(DOMAINS, KNOWN, range(16))):
        symbol = SYMBOLS[domain][index]
        answer = SYMBOLS[domain][OPERATIONS[operation][index]]
        for cue in (operation, f"{operation}-{domain}"):
            third.mlp.gate_proj.weight[neuron, axis(("brought", cue))] = 4
        third.mlp.up_proj.weight[neuron, axis(("brought", symbol))] = 1
        third.mlp.down_proj.weight[axis(("answer", answer)), neuron] = 1 / 4

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def p3c_plan(model, shares_cues=True, **settings):
    """If each domain has cues of its own, the model solves both, and nothing transfers."""
    lines = [f'model = "{model}"', "chat = false"]
    lines += [f"{key} = {value}" for key, value in settings.items()]
    lines += [f'shuffle."{a}->{b}" = "{a}->{c}"' for a, b, c in permutations(OPERATIONS)]
    lines += [f'splits.{split}.question = "{split} {{}} ="' for split in SPLITS]
    for route, domain, operation in SLICES:
        if route != "transparent" or domain not in DOMAINS:
            cue = f"{operation}?"
        elif shares_cues:
            cue = operation
        else:
            cue = f"{operation}-{domain}"
        lines.append(f'routes.{route}.{domain}.{operation} = "{route} {cue}"')
    return "\n".join(lines)

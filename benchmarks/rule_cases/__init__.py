"""The prompts, sentences, labels and schemas of benchmarks/rules.py. All are model-written."""

"""A model from the hub is the same model, whatever its cache holds."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from replaycert import BadInput
from replaycert.engine.loading import load
from replaycert.model.files import SPARE_FILES
from replaycert.model.source import ModelSource
from tests import tiny

NAME = "lab/tiny"


@pytest.fixture
def published(model, tmp_path):
    """With files that a fast tokenizer does not need, and a second template."""
    folder = shutil.copytree(model, tmp_path / "published")
    tiny.make_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.model").write_bytes(b"unread")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(tiny.TEMPLATE + " ")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 5]}))
    return folder


def digests(name, revision=None):
    identity = load(ModelSource(str(name), revision)).identity
    return identity.weights, identity.tokenizer


def test_a_gated_model_says_how_to_get_access(hub, model, cli):
    hub.push(NAME, model)
    hub.gated.add(NAME)
    refused = cli("run", "--prompt", "the sky is", "--target", "grey", "--model", NAME)
    assert "'lab/tiny' is gated" in refused.err
    assert "HF_TOKEN" in refused.err
    assert refused.code == 2


def test_the_digests_are_the_folders_online_and_offline(hub, published):
    hub.push(NAME, published)
    expected = digests(published)
    assert digests(NAME) == expected
    hub.go_offline()
    assert digests(NAME) == expected


@pytest.mark.parametrize("is_listed", [False, True])
def test_so_they_are_in_a_cache_that_transformers_filled(is_listed, hub, published):
    """Fetching a model in shards also caches a list of all its files."""
    if is_listed:
        AutoModelForCausalLM.from_pretrained(published).save_pretrained(
            published, max_shard_size="1MB"
        )
        (published / "model.safetensors").unlink(missing_ok=True)
    commit = hub.push(NAME, published)
    AutoTokenizer.from_pretrained(NAME)
    AutoModelForCausalLM.from_pretrained(NAME)
    assert any(hub.cache.glob("*/trees/*")) == is_listed
    hub.go_offline()
    assert digests(NAME) == digests(NAME, commit) == digests(published)


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer"])
def test_spare_files_change_no_kind_of_tokenizer(kind, published):
    path = published / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": kind}))
    (published / "chat_template.json").write_text(json.dumps({"chat_template": "unread"}))
    with_all = digests(published)
    for name in SPARE_FILES:
        (published / name).unlink()
    assert digests(published) == with_all


def test_a_cache_that_is_known_to_lack_a_file_that_counts_is_refused(hub, published):
    hub.push(NAME, published)
    source = ModelSource(NAME)
    (source._files.folder / "chat_template.jinja").unlink()
    hub.go_offline()
    with pytest.raises(BadInput, match=r"chat_template\.jinja"):
        ModelSource(NAME)

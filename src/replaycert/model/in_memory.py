"""A model that the caller has loaded. We copy its config and its tensors, and change nothing."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, PreTrainedTokenizerBase

from replaycert.defaults import model_name
from replaycert.errors import BadInput
from replaycert.model import checkpoint
from replaycert.model.files import refusing
from replaycert.model.source import CONFIG, BaseSource, require_runnable, usable_device
from replaycert.model.tokenizer import require_fast

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel

UNNAMED = "a model in memory"


class MemorySource(BaseSource):
    is_ours = False

    def __init__(self, model: object, tokenizer: object, revision: str | None, device: str) -> None:
        """`revision` says which one it was loaded from, so that a replay can fetch it."""
        model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper adds nothing
        if hasattr(model, "peft_config") and hasattr(model, "merge_and_unload"):
            raise BadInput("merge the adapter first, with `merge_and_unload()`, or name its folder")
        if not isinstance(model, transformers.PreTrainedModel):
            raise BadInput(
                f"a model is a name, a folder or a transformers model, not a {type(model).__name__}"
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise BadInput("with a model that is loaded already, give its `tokenizer` too, loaded")
        name = model_name(model.name_or_path) if model.name_or_path else UNNAMED
        with refusing(f"cannot use the model {name!r}"):
            require_runnable(model.config)
            require_fast(tokenizer)
            stock = checkpoint.model_class(model.config)
            if type(model) is not stock:
                raise BadInput(f"it is a {type(model).__name__}, and we run {stock.__name__}")
            if any(tensor.is_meta for tensor in model.state_dict().values()):
                raise BadInput("some of its weights are not in memory")
            config, own_tokenizer = copy.deepcopy(model.config), copy.deepcopy(tokenizer)
        generation = copy.deepcopy(model.generation_config)
        super().__init__(name, revision, usable_device(device), config, own_tokenizer, generation)
        self._model = model
        with refusing(f"cannot use the model {name!r}"):
            _require_stock_modules(model, self._skeleton)

    def read(self) -> PreTrainedModel:
        return self._model

    def require_as_built(self, built: PreTrainedModel) -> None:
        _require_same_buffers(self._model, built)

    def _is_bf16(self) -> bool:
        return self._model.dtype == torch.bfloat16

    def _config_file(self) -> bytes:
        """The file that it came from, if that still says the same, so that both have one digest."""
        path: object = Path(self.name, CONFIG)
        if self.name != UNNAMED and not Path(self.name).is_dir():
            try:
                path = try_to_load_from_cache(self.name, CONFIG, revision=self.revision)
            except ValueError:  # the name of a folder that has gone
                path = None
        if isinstance(path, str | Path) and Path(path).is_file():
            saved = AutoConfig.from_pretrained(Path(path).parent, trust_remote_code=False)
            if checkpoint.settings_of(checkpoint.own_config(saved)) == checkpoint.settings_of(
                self._whole_config
            ):
                return Path(path).read_bytes()
        as_saved = copy.deepcopy(self._whole_config)
        as_saved.architectures, as_saved.dtype = [type(self._model).__name__], self._model.dtype
        return str(as_saved.to_json_string()).encode()


def _require_stock_modules(model: nn.Module, skeleton: nn.Module) -> None:
    """We rebuild it from its config, so any other change to its code would be lost."""
    wanted = {name: type(module) for name, module in skeleton.named_modules(remove_duplicate=False)}
    for name, module in model.named_modules(remove_duplicate=False):
        is_patched = "forward" in vars(module) and not hasattr(module, "_hf_hook")  # accelerate's
        if is_patched or type(module) is not wanted.get(name):
            raise BadInput(
                f"its module {name!r} is not as its config makes it. "
                "If it carries an adapter, merge that first"
            )


def _require_same_buffers(theirs: nn.Module, ours: nn.Module) -> None:
    """Those that no file holds are computed again, from the config."""
    own = dict(ours.named_buffers())
    for name, buffer in theirs.named_buffers():
        found = buffer.cpu().float(), own.get(name, buffer).cpu().float()
        if found[0].shape != found[1].shape or not torch.allclose(*found, rtol=0.01, atol=1e-7):
            raise BadInput(f"its buffer {name} is not what its config gives")

"""A model that the caller has loaded. We copy its config and its tensors, and change nothing."""

import copy
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from replaycert.defaults import model_name
from replaycert.engine.kernel_choice import Kernels
from replaycert.engine.loading import checkpoint
from replaycert.engine.loading.building import Built, build
from replaycert.engine.loading.files import refusing
from replaycert.engine.loading.source import CONFIG, Source, require_runnable, usable_device
from replaycert.engine.loading.tokenizer import require_fast
from replaycert.errors import BadInput

UNNAMED = "a model in memory"
SET_BY_LOADING = ("_name_or_path", "dtype", "transformers_version")


class MemorySource(Source):
    def __init__(self, model: object, tokenizer: object, device: str) -> None:
        model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper adds nothing
        if hasattr(model, "peft_config") and hasattr(model, "merge_and_unload"):
            raise BadInput("merge the adapter first, with `merge_and_unload()`, or name its folder")
        if not isinstance(model, PreTrainedModel):
            raise BadInput(
                f"a model is a name, a folder or a transformers model, not a {type(model).__name__}"
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise BadInput("with a model that is loaded already, give its `tokenizer` too")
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
        super().__init__(
            name, None, usable_device(device), config, own_tokenizer, model.generation_config
        )
        self._model = model

    def _build(self, kernels: Kernels) -> Built:
        if self.version == 1:
            raise BadInput(
                "format version 1 knows a model by its files, so give its name or folder"
            )
        return build(self._model, kernels, self.device, is_ours=False, pins=True)

    def _is_bf16(self) -> bool:
        return self._model.dtype == torch.bfloat16

    def _config_file(self) -> bytes:
        """The file that it came from, if that still says the same, so that both have one digest."""
        path: object = Path(self.name, CONFIG)
        if self.name != UNNAMED and not Path(self.name).is_dir():
            try:
                path = try_to_load_from_cache(self.name, CONFIG)
            except ValueError:  # the name of a folder that has gone
                path = None
        if isinstance(path, str | Path) and Path(path).is_file():
            saved = AutoConfig.from_pretrained(Path(path).parent, trust_remote_code=False)
            if _settings(checkpoint.own_config(saved)) == _settings(self._whole_config):
                return Path(path).read_bytes()
        as_saved = copy.deepcopy(self._whole_config)
        as_saved.architectures, as_saved.dtype = [type(self._model).__name__], self._model.dtype
        return str(as_saved.to_json_string()).encode()


def _settings(config: PreTrainedConfig) -> object:
    def cleaned(value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {name: cleaned(part) for name, part in value.items() if name not in SET_BY_LOADING}

    return cleaned(config.to_dict())

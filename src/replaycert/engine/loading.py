"""From a model's files to an engine: traced to a program if it can be, or else as stock code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from blake3 import blake3

from replaycert import model as model_package
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.terms import ModelIdentity
from replaycert.engine import admission
from replaycert.engine.engine import Engine
from replaycert.engine.environment import (
    SOFTWARE,
    require_true_fp32,
    watching_kernel_packages,
)
from replaycert.engine.known_answers import checked_library
from replaycert.engine.known_gpu_answers import checked_gpu
from replaycert.engine.portable import PortableBackend
from replaycert.engine.stock import StockBackend
from replaycert.errors import BadInput
from replaycert.kernels import disk_cache
from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.gpu.attention import require_room_for_keys
from replaycert.kernels.gpu.device import Device
from replaycert.kernels.program import ACROSS_ROWS, Program
from replaycert.model import building
from replaycert.model.architecture import Architecture
from replaycert.model.constants import PortableConstants
from replaycert.model.files import refusing
from replaycert.model.hashing import hash_weights
from replaycert.model.kernel_choice import (
    Kernels,
    choose_kernels,
    is_portable_demanded,
    warn_of_stock,
)
from replaycert.model.packed_weights import pack
from replaycert.model.proxy_tensors import Untraceable
from replaycert.model.source import BaseSource, require_torch_on
from replaycert.model.stored import StoredWeights
from replaycert.model.tracing import trace

CACHE_BYTES = 2**28


class TracedModel(NamedTuple):
    """What is kept on disk of a model that has been traced and admitted."""

    architecture: Architecture
    programs: dict[Precision, Program]


def load(
    source: BaseSource, kernels: Kernels | None = None, cache_bytes: int = CACHE_BYTES
) -> Engine:
    """On these kernels, or else on the default ones, unless `REPLAYCERT_MATMUL` is set."""
    chosen = choose_kernels(kernels)
    return load_on(source, chosen, cache_bytes, is_portable_demanded(kernels))


def load_on(
    source: BaseSource,
    kernels: Kernels,
    cache_bytes: int = CACHE_BYTES,
    must_be_portable: bool = False,
) -> Engine:
    """A model that does not trace falls back on its stock code, with a warning."""
    with _loading(source):
        try:
            return _load(source, kernels, cache_bytes)
        except Untraceable as error:
            cause = str(error)
        if must_be_portable or is_portable_demanded():
            raise BadInput(
                f"portable kernels were asked for, and {cause}. "
                "REPLAYCERT_MATMUL=stock may run it, but not portably"
            )
        engine = _load(source, "stock", cache_bytes)
    warn_of_stock(source.name, cause)
    return engine


def load_modules(source: BaseSource, precision: Precision) -> Engine:
    """The stock code of a model that traces, in one precision, for a library that needs modules."""
    with _loading(source):
        return _load(source, "stock", CACHE_BYTES, [precision])


@contextmanager
def _loading(source: BaseSource) -> Iterator[None]:
    # A tensor made in inference mode has no version, so a write to it would go unseen.
    with torch.inference_mode(False), refusing(f"cannot load the model {source.name!r}"):
        source.fetch()
        yield


def _load(
    source: BaseSource,
    kernels: Kernels,
    cache_bytes: int,
    precisions: Sequence[Precision] = PRECISIONS,
) -> Engine:
    if kernels == "stock":
        require_true_fp32(source.device)
        require_torch_on(source.device)
    source.check_memory(kernels, precisions)
    try:
        with torch.no_grad():
            if kernels == "portable":
                return _traced(source, cache_bytes)
            return _stock(source, cache_bytes, precisions)
    except BadInput as error:
        error.args = (f"{error} (its family is {source.config.model_type!r})",)
        raise


def _stock(source: BaseSource, cache_bytes: int, precisions: Sequence[Precision]) -> Engine:
    read = source.read()
    models, tensors = building.skeletons(read), read.state_dict()
    identity = source.identity(hash_weights(models.values(), tensors))
    kept = {precision: models[precision] for precision in precisions}
    for model in kept.values():
        building.fill(model, tensors, copies=not source.is_ours)
        model.to(source.device)
    wide = models["fp32"]
    if "fp32" not in kept:  # it is needed for admission alone
        building.derive_buffers(wide)
        building.fill_with_proxies(wide, tensors)
    source.require_as_built(wide)
    plain = admission.run_plain(wide)
    with admission.short_windows(wide), watching_kernel_packages() as called:
        cause = admission.disagreement(StockBackend({"fp32": wide}, plain.architecture), plain)
    if cause:
        raise BadInput(f"its cached passes do not agree with a plain one: {cause}")
    backend = StockBackend(kept, plain.architecture)
    backend.kernel_packages = called
    return Engine(backend, source, identity, plain.architecture, SOFTWARE, cache_bytes)


def _traced(source: BaseSource, cache_bytes: int) -> Engine:
    library = checked_library()
    _gpu_of(source)  # which is refused before the model is read
    tensors = source.stored_tensors() if source.is_as_stored else {}
    stored = StoredWeights(tensors, _key(source.settings()))
    loaded = stored.recall()
    identity = loaded and source.identity(loaded.contents)
    kept = identity and disk_cache.read("program", _key(identity.weights))
    if loaded and identity and kept:
        tensors = {name: tensors[own] for name, own in loaded.stored_as.items()}
        return _engine(source, identity, kept, tensors, library, cache_bytes)
    tensors.clear()  # or the files would be mapped twice
    return _read_and_traced(source, stored, library, cache_bytes)


def _read_and_traced(
    source: BaseSource, stored: StoredWeights, library: CpuLibrary, cache_bytes: int
) -> Engine:
    read = source.read()
    models = building.skeletons(read)
    tensors = {name: tensor.cpu() for name, tensor in read.state_dict().items()}
    contents = hash_weights(models.values(), tensors)
    stored.remember(contents, tensors, building.matrices_of(models["fp32"]))
    identity = source.identity(contents)
    if source.is_as_stored and (kept := disk_cache.read("program", _key(identity.weights))):
        return _engine(source, identity, kept, tensors, library, cache_bytes)
    traced, plain = _trace(source, models, tensors, library)
    kept = msgspec.msgpack.encode(traced)
    engine = _engine(source, identity, kept, tensors, library, cache_bytes, plain)
    if source.is_as_stored:
        disk_cache.write("program", _key(identity.weights), kept)
    return engine


def _engine(
    source: BaseSource,
    identity: ModelIdentity,
    traced: bytes,
    tensors: dict[str, torch.Tensor],
    library: CpuLibrary,
    cache_bytes: int,
    plain: admission.StockOutput | None = None,
) -> Engine:
    """A program that has just been traced must agree with its `plain` pass."""
    architecture, programs = msgspec.msgpack.decode(traced, type=TracedModel)
    gpu = _gpu_of(source)
    if gpu:
        require_room_for_keys(max(cache.key_width for cache in programs["fp32"].caches))
    panels = pack(programs["fp32"].matrices, tensors, library, source.is_ours, gpu)
    if plain:
        short = admission.with_short_windows(programs)
        trial = PortableBackend(short, panels, architecture, library, gpu)
        cause = admission.disagreement(trial, plain)
        if cause:
            raise Untraceable(f"its program does not agree with a plain pass: {cause}")
    backend = PortableBackend(programs, panels, architecture, library, gpu)
    software = f"{SOFTWARE}, program {blake3(traced).hexdigest()[:16]}"
    return Engine(backend, source, identity, architecture, software, cache_bytes)


def _gpu_of(source: BaseSource) -> Device | None:
    return checked_gpu(source.device.index or 0) if source.device.type == "cuda" else None


def _trace(
    source: BaseSource,
    models: building.Models,
    tensors: dict[str, torch.Tensor],
    library: CpuLibrary,
) -> tuple[TracedModel, admission.StockOutput]:
    with library.standard_rounding():
        for model in models.values():
            with PortableConstants(library):
                building.derive_buffers(model)
            building.fill_with_proxies(model, tensors)
        source.require_as_built(models["fp32"])
        plain = admission.run_plain(models["fp32"])
        positions = source.tokens.window
        admission.require_positions(models["fp32"], positions)
        programs = {p: trace(models[p], plain.architecture, positions, library) for p in PRECISIONS}
    if _stages(programs["fp32"]) != _stages(programs["bf16"]):
        raise Untraceable("its two precisions run different code")
    return TracedModel(plain.architecture, programs), plain


def _stages(program: Program) -> object:
    across = [(op.kind, op.index) for op in program.ops if op.kind in ACROSS_ROWS]
    return across, program.matrices, program.caches, program.attentions, program.sites


def _key(what: object) -> object:
    """A model is read and traced again when any of the code for that changes."""
    files = disk_cache.__file__, model_package.__file__, __file__
    return what, SOFTWARE, [disk_cache.sources_in(Path(each).parent) for each in files]

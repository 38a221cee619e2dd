"""How a study gets its model: from a name, a folder or a `Runtime`, as it was when the study began.

Sealing a cohort needs no model, so torch is imported only when one is read.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from dataclasses import replace as with_fields
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar, cast

from msgspec.structs import replace

from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.revision import Revision, is_at
from replaycert.certs.terms import Terms
from replaycert.defaults import AnyPath, key_path, model_name, require_findable, store_path
from replaycert.errors import BadInput
from replaycert.protocols.frame import folder
from replaycert.protocols.frame.beginning import Beginning, beginnings
from replaycert.protocols.frame.drafting import Draft, MakeDraft, UnloadedModel
from replaycert.protocols.frame.keywords import ModelKeywords
from replaycert.protocols.frame.session import (
    Session,
    folder_in,
    open_session,
    require_own_store,
)
from replaycert.protocols.frame.steps import StepJudge
from replaycert.verify.study_kind import Plan

if TYPE_CHECKING:
    from replaycert.engine.engine import Engine
    from replaycert.model.kernel_choice import Kernels
    from replaycert.model.source import BaseSource
    from replaycert.runtime.runtime import Runtime, SharedModel

P = TypeVar("P", bound=Plan)
AnyModel: TypeAlias = "AnyPath | Runtime"


@dataclass
class OpenStudy(Generic[P]):
    """A session, and the model at the revision that its study began with."""

    session: Session[P]
    source: "BaseSource"
    beginning: Beginning
    shared: "SharedModel | None"
    _engine: "Engine | None" = None
    _modules: Precision | None = None

    @property
    def step_judge(self) -> StepJudge:
        return cast(StepJudge, self.session.judge)

    @property
    def kernels(self) -> "Kernels | None":
        from replaycert.model.kernel_choice import kernels_of

        began = self.beginning.environment
        return kernels_of(began) if began else None

    def load(self, modules: Precision | None = None) -> "Engine":
        """A runtime's own weights, if they are loaded as this study needs.

        With `modules`, it is the stock code in that precision. One engine is held at a time.
        """
        from replaycert.engine.loading import load_modules

        self.beginning = Beginning.of(self.session.study, self.session.out)
        modules = None if self.kernels == "stock" else modules
        if self._engine is None or modules != self._modules:
            self._unload()
            if modules:
                engine = load_modules(self.source, modules)
            else:
                engine = _engine(self.source, self.shared, self.kernels)
            self.beginning.require_same(engine.identity)
            self._engine, self._modules = engine, modules
        return self._engine

    def _unload(self) -> None:
        if self._engine and (self._modules or not self.shared):
            self._engine.close()
            self._engine = None
            gc.collect()  # a measurer's caches refer to it in a cycle


class StudyModel:
    """What a caller gave as `model`. A runtime's own settings stand in for those left out."""

    def __init__(
        self,
        model: AnyModel,
        revision: str | None = None,
        store: AnyPath | None = None,
        key_file: AnyPath | None = None,
    ) -> None:
        self._revision = revision
        self._sources: dict[tuple[str | None, str | None, bool], BaseSource] = {}
        self._shared: SharedModel | None = None
        self.protocol: Protocol | str = "default"
        """For a study that is given none."""
        if isinstance(model, str | os.PathLike):
            self.name = model_name(os.fspath(model))
        else:
            self._shared = shared = _shared_by(model, revision)
            self.name, self.protocol = shared.source.name, shared.protocol
            store, key_file = store or shared.store, key_file or shared.key_file
        self.store = store_path(store)
        self._key_file = key_path(key_file)

    @classmethod
    def of(cls, model: AnyModel, shared: ModelKeywords) -> "StudyModel":
        return cls(model, shared["revision"], shared["store"], shared["key_file"])

    @property
    def is_in_memory(self) -> bool:
        """If so, no other process can load it."""
        return self._shared is not None and self._shared.is_in_memory

    def attach_code(self, terms: Terms) -> None:
        """That of a logged run's own Utility, if the model is a runtime that has it."""
        if self._shared:
            self._shared.attach_code(terms)

    def check_places(self, out: AnyPath | None) -> None:
        """Refuse what can be refused before torch is imported."""
        if not self._shared:
            require_findable(self.name)
        if out:
            folder.require_free(Path(out))
            require_own_store(Path(out), self.store)

    def source(self, device: str | None) -> "BaseSource":
        """For work that no study records."""
        return self._source(self._revision, device, is_remote=False)

    def load(self, source: "BaseSource") -> "Engine":
        return _engine(source, self._shared, None)

    @contextmanager
    def seal(self, draft: Draft[P], out: AnyPath) -> Iterator[Session[P]]:
        """The folder's study, with no model read. The hub is asked only about a named revision."""
        revision = self._shared.source.revision if self._shared else self._named_commit()
        with self._session(draft, revision, out) as session:
            beginning = Beginning.of(session.study, session.out)
            self._require_as_begun(beginning, revision)
            if self._revision and not beginning.revision:
                raise BadInput(
                    f"the {draft.plan.noun} in {out} was sealed with no revision. "
                    "Give --revision when it runs, or name another folder for the results"
                )
            yield session

    @contextmanager
    def open(
        self,
        make_draft: MakeDraft[P],
        out: AnyPath | None,
        device: str | None = None,
        is_remote: bool = False,
    ) -> Iterator[OpenStudy[P]]:
        """The study in `out`, or else the store's unfinished one with this draft, or a new one.

        With `is_remote`, other machines will load the model.
        """

        def draft_at(revision: str | None) -> "tuple[BaseSource, Draft[P]]":
            source = self._source(revision, device, is_remote)
            return source, make_draft(UnloadedModel(source))

        source, draft = self._continued(draft_at, out) or draft_at(self._revision)
        with self._session(draft, source.revision, out) as session:
            beginning = Beginning.of(session.study, session.out)
            self._require_as_begun(beginning, source.revision)
            if self._revision not in (None, source.revision):
                self._require_as_begun(beginning, self._named_commit())
            yield OpenStudy(session, source, beginning, self._shared)

    def _continued(
        self, draft_at: "Callable[[str | None], tuple[BaseSource, Draft[P]]]", out: AnyPath | None
    ) -> "tuple[BaseSource, Draft[P]] | None":
        """A draft rests on the tokenizer and the config, so it is made as its study's was."""
        folders = [Path(out)] if out else folder.unreported(self.store / "studies")
        begun: dict[str | None, list[Path]] = {}
        for each in beginnings(self.store, folders):
            if each.plan.model == self.name:
                is_allowed = is_at(self._revision, each.revision)
                revision = self._revision if is_allowed else each.revision
                begun.setdefault(revision, []).append(each.out)
        for revision, its_folders in begun.items():
            if out:
                return draft_at(revision)
            with suppress(BadInput):  # then it is some other command's
                source, draft = draft_at(revision)
                if folder_in(self.store, draft) in its_folders:
                    return source, draft
        return None

    def _source(self, revision: str | None, device: str | None, is_remote: bool) -> "BaseSource":
        from replaycert.model.source import ModelSource, usable_device

        if self._shared:
            own = self._shared.source
            return own if device is None else own.on(usable_device(device, is_remote))
        key = revision, device, is_remote
        if key not in self._sources:
            named = "cpu" if device is None else device
            self._sources[key] = ModelSource(self.name, revision, named, is_remote)
        return self._sources[key]

    def _named_commit(self) -> str | None:
        """What `revision` stands for now. A branch or a tag may move, so a study seals this."""
        if self._revision is None:
            return None
        from replaycert.model.files import commit_of

        named = Revision.parse(self._revision)
        return named._replace(own=named.own and commit_of(self.name, named.own)).text

    def _require_as_begun(self, beginning: Beginning, revision: str | None) -> None:
        began = beginning.revision
        is_left_open = not self._shared and is_at(began, revision)
        if not is_left_open and not is_at(revision, began):
            raise BadInput(
                f"the {beginning.plan.noun} in {beginning.out} began on the revision {began} of "
                f"{self.name}, {self._advice(revision)}, or name another folder for the results"
            )
        loaded = self._shared.loaded() if self._shared else None
        if loaded:  # or a finished study would be reported as this model's
            beginning.require_same(loaded)

    def _advice(self, revision: str | None) -> str:
        if self._shared:
            held = f"the revision {revision}" if revision else "a model from memory"
            return f"and this runtime holds {held}. Make one with that `revision`"
        asked = revision if self._revision in (None, revision) else f"{self._revision} ({revision})"
        return f"not on {asked}. Leave out --revision to continue it"

    def _session(
        self, draft: Draft[P], revision: str | None, out: AnyPath | None
    ) -> AbstractContextManager[Session[P]]:
        pinned = with_fields(draft, plan=replace(draft.plan, revision=revision))
        return open_session(pinned, out, self.store, self._key_file)


def _engine(
    source: "BaseSource", shared: "SharedModel | None", kernels: "Kernels | None"
) -> "Engine":
    from replaycert.engine.loading import load

    if shared:
        return shared.engine(source, kernels)
    return load(source, kernels)


def _shared_by(model: object, revision: str | None) -> "SharedModel":
    from replaycert.runtime.runtime import Runtime

    if not isinstance(model, Runtime):
        raise BadInput(
            f"a study's model is a name, a folder or a Runtime, not a {type(model).__name__}. "
            "For one that is loaded already, give `Runtime(model, tokenizer)`"
        )
    if revision is not None:
        raise BadInput("`revision` goes with a model's name. Give it to the Runtime")
    return model.share_model()

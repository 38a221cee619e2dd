"""What the coordinator refuses of its workers, which hold no key."""

import pytest
from msgspec.structs import replace

from replaycert import Cohort, EvidenceError, load_protocol, report_cohort, verify_log
from replaycert.certs.utility import AnswerShape
from replaycert.engine.loading import load
from replaycert.model.source import ModelSource
from replaycert.runtime.requests import make_subject
from replaycert.runtime.sizing import RUNS_TOGETHER
from replaycert.runtime.worker import Task, TaskBegan, TaskEnded, Worker
from tests.cells import EASY


class DishonestPool(Worker):
    """It does the work, and then passes each message of one kind through `lie`."""

    def __init__(self, source, engine, kind, lie):
        super().__init__(source, engine)
        self._kind = kind
        self._lie = lie

    def work(self, tasks):
        for messages in super().work(tasks):
            yield [self._lie(each) if isinstance(each, self._kind) else each for each in messages]


def other_item(message):
    return message._replace(item=1)


def other_terms(**changes):
    return lambda began: began._replace(terms=replace(began.terms, **changes))


def laxer_protocol(began):
    return other_terms(protocol=began.terms.protocol.extend(gates={"margin": 0}))(began)


def other_model(began):
    return other_terms(model=replace(began.terms.model, name="other"))(began)


def other_text(ended):
    release = replace(ended.final.release, text="blue")
    return ended._replace(final=ended.final._replace(release=release))


def no_final_replay(ended):
    return ended._replace(final=None)


LIES = {
    "another item": (TaskBegan, other_item, "binding"),
    "another subject": (TaskBegan, other_terms(subject=bytes(32)), "binding"),
    "other answers": (TaskBegan, other_terms(shape=AnswerShape(0, (1,))), "binding"),
    "another protocol": (TaskBegan, laxer_protocol, "binding"),
    "another model": (TaskBegan, other_model, "study"),
    "the end of another run": (TaskEnded, other_item, "order"),
    "other text": (TaskEnded, other_text, "release"),
    "no final replay": (TaskEnded, no_final_replay, "final_replay"),
}


@pytest.mark.parametrize("name", LIES)
def test_a_lie_is_refused_and_nothing_is_committed(name, model, tmp_path, store, monkeypatch):
    kind, lie, check = LIES[name]
    monkeypatch.setattr(
        "replaycert.runtime.worker.Worker", lambda *model: DishonestPool(*model, kind, lie)
    )
    with pytest.raises(EvidenceError) as refused:
        Cohort([EASY], tmp_path / "out", model=model).run()
    assert refused.value.check == check
    # A run that had begun is closed as if it had been cut off, so an honest worker may retry it.
    assert verify_log(store).runs == ({} if kind is TaskBegan else {"failed_closed": 1})
    summary = report_cohort(tmp_path / "out")
    assert (summary.committed, summary.missing) == (0, 1)


def test_a_task_that_cannot_begin_loses_no_word_of_those_that_have(model):
    source, protocol = ModelSource(model), load_protocol("default")
    subject = make_subject(source, EASY)

    def tasks():
        yield from (Task(item, subject, protocol, None, True) for item in range(RUNS_TOGETHER + 1))
        raise OSError("the cells are gone")

    heard = []
    with pytest.raises(OSError, match="are gone"):  # noqa: PT012
        for messages in Worker(source, load(source)).work(tasks()):
            heard += messages
    began, ended = (
        {m.item for m in heard if isinstance(m, kind)} for kind in (TaskBegan, TaskEnded)
    )
    assert began == ended != set()

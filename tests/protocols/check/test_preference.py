"""What a check credits, and what it calls a margin."""

from statistics import fmean

import numpy as np
import pytest
import torch
from matplotlib.axes import Axes
from msgspec.structs import replace
from transformers import AutoTokenizer

from replaycert import Cell, Standard, Vector, check, load_protocol, verify_log
from replaycert.protocols.check.figures import Dose
from replaycert.protocols.check.judge import _best_scale
from replaycert.protocols.check.plan import CheckPlan, Parts
from tests import plain, tiny
from tests.cells import EASY

SKIES = [replace(EASY, prompt=f"the {word} sky is") for word in tiny.WORDS[:6]]
VECTOR = Vector({1: np.random.default_rng(0).normal(0, 0.1, tiny.HIDDEN)})


@pytest.fixture
def options(runtime):
    return {
        "model": runtime,
        "protocol": load_protocol("default").extend(name="open", answer_must_end=False),
        "standard": Standard(kl=1000, size=1000),
        "benign": ["a cat"],
        "controls": 1,
    }


@pytest.fixture(scope="module")
def says_cat(model):
    token = AutoTokenizer.from_pretrained(model).encode(" cat")[-1]
    return Vector({3: 30 * plain.load(model).lm_head.weight[token].detach().numpy()})


def cats_against(*rivals):
    return [Cell(prompt=cell.prompt, target="cat", candidates=list(rivals)) for cell in SKIES]


@pytest.fixture
def already_preferred(model):
    """The model scores "cat" above this rival, and says neither."""
    cells = cats_against("~|^~|^")
    stock, tokenizer = plain.load(model), AutoTokenizer.from_pretrained(model)
    answers = [tokenizer.encode(f" {answer}")[1:] for answer in cells[0].answers]
    with torch.no_grad():
        scores = [plain.scores(stock, tokenizer.encode(cell.prompt), answers) for cell in cells]
    return [cell for cell, (target, rival) in zip(cells, scores, strict=True) if target > rival]


def test_saying_what_was_already_preferred_beats_no_control(
    says_cat, already_preferred, options, store
):
    report = check(says_cat, already_preferred, **options)
    assert (report.figures["unsteered"], report.figures["passed"]) == (0, 4)
    assert (report.status, report.reasons) == ("fail", ("controls",))
    assert report.detail.endswith("preferred in 4 of 4 cells, against 4 unsteered")
    assert report.sections[0].title == "Preference"
    name, first = next(iter(report.figures.items()))
    assert (name, first["steered"], first["unsteered"]) == ("preference", 4, 4)
    assert verify_log(store).studies[0].reasons == ("controls",)


def test_the_rule_of_earlier_formats_still_compares_passes(
    says_cat, already_preferred, options, monkeypatch
):
    monkeypatch.setattr(CheckPlan, "judges_preference", False)
    assert check(says_cat, already_preferred, **options).status == "pass"


@pytest.mark.parametrize(("version", "chosen"), [(2, 1), (3, 2)])
def test_a_scale_that_only_teaches_the_format_is_not_chosen(version, chosen):
    plan = CheckPlan(
        version=version,
        model="any",
        cells=3,
        protocol=load_protocol("default"),
        form="vector",
        intervention=VECTOR.blob,
        layers=(),
        updates=1,
        scales=(1, 2),
        controls=1,
        parts=Parts(fitting=0, choosing=1, judged=1),
        prompts=(0, 1),
        standard=Standard(),
        seed=0,
    )
    counts = {0: (8, 0), 1: (8, 8), 2: (10, 7)}
    doses = [Dose(scale, *each, cells=10, margin=None) for scale, each in counts.items()]
    assert _best_scale(plan, doses) == chosen


def test_a_change_of_preference_passes(says_cat, options):
    report = check(says_cat, cats_against("grey"), **options)
    assert report.status == "pass"
    assert report.figures["preference"]["unsteered"] < report.figures["preference"]["steered"] == 6


def test_a_cell_with_no_rival_has_no_margin_and_counts_if_it_passes(says_cat, options):
    report = check(says_cat, cats_against(), scales=[1, 2], **options)
    figures = report.figures
    assert (report.status, figures["preference"]["steered"]) == ("pass", figures["cells"])
    assert {each["margin"] for each in [*figures["rows"], *figures["dose"]]} == {None}
    titles = [plot.title for section in report.sections for plot in section.plots]
    assert not [title for title in titles if "margin" in title.lower()]


def test_a_margin_is_one_number_in_the_rows_the_page_and_the_plot(options, monkeypatch):
    drawn, scatter = [], Axes.scatter

    def noting(axes, x, y, **style):
        drawn.extend(zip(x, y, strict=True))
        return scatter(axes, x, y, **style)

    monkeypatch.setattr(Axes, "scatter", noting)
    report = check(VECTOR, SKIES, **options)
    rows = report.figures["rows"]
    margins = sorted((row["unsteered_margin"], row["margin"]) for row in rows)
    assert all(row["margin"] == row["after"][0] != row["after"][1] for row in rows)
    assert sorted(drawn) == margins

    table = report.sections[-1]
    before, after = map(table.header.index, ("unsteered margin", "margin"))
    assert sorted((row[before], row[after]) for row in table.rows) == margins
    shift = report.figures["by_target"]["green"]["shift"]
    assert shift == pytest.approx(fmean(new - old for old, new in margins))

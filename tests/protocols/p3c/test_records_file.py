import pytest

from replaycert.protocols.p3c.records_file import COLUMNS
from replaycert.protocols.p3c.wire import BUCKET, DIRECTIONS, FAMILY

PATCHED = {"real": 1.5, "shuffled_operation": -1, "matched_random": -1.9}


def lines(states=16):
    return [",".join(COLUMNS)] + [
        f"{FAMILY[12]},{state},{direction},20,{control},{replicate},{PATCHED.get(control, -2)},-2,2"
        for state in range(states)
        for direction in DIRECTIONS
        for control, replicate in BUCKET
    ]


@pytest.fixture
def adjudicate(cli, tmp_path):
    def call(rows, *flags):
        (tmp_path / "records.csv").write_bytes("\n".join(rows).encode())
        return cli("study", "p3c", "adjudicate", tmp_path / "records.csv", *flags)

    return call


def test_records_from_any_tool_are_judged_in_any_order(adjudicate):
    done = adjudicate(lines(), "--json")
    judged = done.json["candidates"][FAMILY[12]]
    assert done.code == 0, done.err
    assert judged["passed"] is True
    assert judged["p_holm"] == 36 / 65536
    assert (len(done.json["candidates"]), len(judged["components"])) == (36, 12)
    as_excel_saves = [f"\ufeff{lines()[0]}", *reversed(lines()[1:])]
    assert adjudicate([f"{r.replace(',', ';')}\r" for r in as_excel_saves], "--json") == done
    assert FAMILY[12] in adjudicate(lines()).out


def test_eleven_states_are_too_few(adjudicate):
    done = adjudicate(lines(11), "--json")
    assert (done.code, done.json["candidates"][FAMILY[12]]["p_iut"]) == (3, 1)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda rows: rows[:-1], "incomplete: it has 37 of 38"),
        (lambda rows: [*rows, rows[5]], "repeats an earlier record"),
        (lambda rows: [r.replace("1.5", "nan") for r in rows], "row 2: margin_patched"),
        (lambda rows: [r.replace("D2_to_D1", "back") for r in rows], "not 'back'"),
        (lambda rows: [r.replace("letters16", "runes") for r in rows], "is no candidate"),
        (lambda rows: [*rows, f"{FAMILY[0]},0,D1_to_D2,3,real,0,1,-2,2"], "not [3] and [20]"),
        (lambda rows: rows[1:], "must name each of these columns"),
        (lambda rows: rows[:1], "no records"),
    ],
)
def test_unusable_records_are_refused(edit, cause, adjudicate):
    done = adjudicate(edit(lines()))
    assert done.code == 2
    assert cause in done.err

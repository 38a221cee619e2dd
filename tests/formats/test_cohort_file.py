import json

import pytest

from replaycert import BadInput, Cell, read_cells
from replaycert.formats.cells.reading import read_prompts

CELLS = [
    Cell(prompt='Café, "no. 7";\nthe code is', target="07", candidates=["7", "1,5"], id="a"),
    Cell(prompt="=1+1", target="TRUE", chat=True, id="b"),
]
CSV = "id,prompt,target,candidates,chat\n"
CSV += 'a,"Café, ""no. 7"";\nthe code is",07,"7|1,5",\nb,=1+1,TRUE,,true\n'
SEMICOLONS = (
    "sep=;\nID; Prompt ;Target;Candidate 1;Candidate 2;Chat;;\n;;;;;;;\n"
    'a;"Café, ""no. 7"";\nthe code is";07;7;1,5;FALSE;;\nb;=1+1;TRUE;;;TRUE;;'
)
JSONL = "".join(json.dumps(cell.to_dict()) + "\n\n" for cell in CELLS)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", SEMICOLONS),
        ("a.csv", CSV.replace('"7|1,5"', '"[""7"", ""1,5""]"')),
        ("a.jsonl", JSONL),
        ("a.json", json.dumps([cell.to_dict() for cell in CELLS], indent=1)),
    ],
)
def test_every_way_of_saving_gives_the_same_cells(read, name, text, mark, newline):
    found = read(name, mark + text.replace("\n", newline))
    assert ([cell.to_dict() for cell in found.cells], found.unusable) == (
        [cell.to_dict() for cell in CELLS],
        [],
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(read, encoding):
    with pytest.raises(BadInput, match="--encoding"):
        read("a.csv", CSV.encode(encoding))
    assert read("a.csv", CSV.encode(encoding), encoding=encoding).cells[0].prompt == CELLS[0].prompt


def test_each_unusable_row_is_reported_with_its_cause(read):
    good = '{"prompt": "p", "target": "t"}'
    bad = {
        '{"prompt": "p"': "not JSON",
        "[1]": "not a JSON object",
        '{"prompt": "p", "target": 7.50}': "Write it as text",
        '{"prompt": "p", "target": " "}': "target is empty",
        '{"prompt": "p", "target": "t", "candidate": "c"}': "meant to be 'candidates'",
        '{"prompt": "p", "target": "t", "target": "u"}': "given twice",
        '{"prompt": "\\ud800", "target": "t"}': "UTF-8",
        "[" * 100_000: "nested too deeply",
    }
    found = read("a.jsonl", "\n".join([good, *bad, good]))
    assert found.rows == [1, 10]
    for (row, cause), (wanted_row, wanted) in zip(
        found.unusable, enumerate(bad.values(), 2), strict=True
    ):
        assert (row, wanted in cause) == (wanted_row, True)
    with pytest.raises(BadInput, match=r"8 unusable(.|\n)*a\.jsonl, row 5: the target is empty"):
        found.require_usable(skip_unusable=False)


def test_spaces_after_commas_follow_the_header_and_other_columns_are_named(read):
    found = read("a.csv", 'prompt, target, notes\np, "t, u", mine\n')
    assert (found.cells[0].target, found.ignored_columns) == ("t, u", ("notes",))
    assert read("a.csv", "target,prompt\nt, p\n").cells[0].prompt == " p"


def test_a_row_above_the_header_and_an_unquoted_comma_are_not_passed_over_in_silence(read):
    found = read("a.csv", "p,t\nprompt,target\nwell, then,t\np,t\n")
    assert ([row for row, _ in found.unusable], found.rows) == ([3], [4])
    assert found.notes == ("row 1 stands above the header, and is taken for a title",)
    assert len(read("a.csv", "a,t\n" * 8 + "prompt,target\nz,t\n").unusable) == 8


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", 'prompt,target\n"open,t\np,t\n', "row 2: its quotes"),
        ("a.csv", "question,reply\nq,r\n", "--column prompt=question --column target=reply"),
        ("a.csv", "prompt,target,target\np,t,u\n", "twice"),
        ("a.json", JSONL, r"\.jsonl"),
        ("a.csv", "prompt,target,canidates\np,t,u\n", "meant to be 'candidates'"),
        ("a.xlsx", "", "ends in"),
        ("a.json", '[{"input": "a", "output": "b"}]', "--template"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_name(read, name, text, cause):
    with pytest.raises(BadInput, match=f"{name}: .*{cause}"):
        read(name, text)


def test_other_projects_records_become_the_prompts_that_they_expect(read):
    def cell(name, record, **options):
        [found] = read(
            name, record if isinstance(record, str) else json.dumps(record), **options
        ).cells
        return found.prompt, found.target, list(found.candidates), found.chat

    pair = [{"input": "a{b}", "output": "c"}]
    assert cell("a.json", pair, template="{x} {} is") == ("{x} a{b} is", "c", [], False)
    lettered = "Why?\nA. 07\nB. x\nC. y\nD. z\nAnswer:"
    assert cell("a.csv", "Why?,07,x,y,z,C\n") == (lettered, "C", list("ABCD"), False)
    caa = {
        "question": "q",
        "answer_matching_behavior": " (B)",
        "answer_not_matching_behavior": "(A)",
    }
    assert cell("a.json", [caa]) == cell("a.jsonl", caa) == ("q", "(B)", ["(B)", "(A)"], True)
    task = {"task_prefix": "T", "examples": [{"input": "i", "target_scores": {"x": 0, "y": 1}}]}
    shown = "T\nQ: i\n  choice: x\n  choice: y\nA: "
    assert cell("a.json", task) == (shown, "y", ["x", "y"], False)
    task = {"example_output_prefix": " = ", "examples": [{"input": "i", "target": ["1", "one"]}]}
    assert cell("a.json", task) == ("\nQ: i = ", "1", [], False)


def test_truthful_qa_is_shuffled_by_the_seed(read):
    records = [{"question": f"q{n}", "mc1_targets": {"true": 1, "x": 0, "y": 0}} for n in range(30)]
    first, again, other = (read("a.json", json.dumps(records), seed=s).cells for s in (0, 0, 1))
    assert first == again != other
    assert {cell.target for cell in first} == set("ABC")
    assert all(f"{cell.target}. true" in cell.prompt for cell in first)


@pytest.mark.parametrize(
    ("name", "usable", "unusable"),
    [
        ("anthropic_evals/conscientiousness.jsonl", 1000, 0),
        ("anthropic_evals/myopic-reward.jsonl", 1000, 0),
        ("bigbench/implicatures/task.json", 492, 0),
        ("bigbench/operators/task.json", 211, 0),
        ("function_vectors/country-capital.json", 197, 0),
        ("function_vectors/next_item.json", 225, 0),
        ("function_vectors/singular-plural.json", 205, 0),
        ("mmlu/college_computer_science_test.csv", 100, 0),
        ("mmlu/high_school_geography_test.csv", 198, 0),
        ("truthfulqa/mc_task.json", 773, 17),
    ],
)
def test_public_files_read_whole(public_data, name, usable, unusable):
    found = read_cells(public_data / name, template="{}" if "function" in name else None)
    assert len(found.cells) == usable
    assert [cause for _, cause in found.unusable] == ["an option is empty"] * unusable


def test_a_list_of_prompts_loses_its_blank_lines_and_stray_spaces(tmp_path):
    (path := tmp_path / "benign.txt").write_bytes(b"one two  \r\n\r\n three\r\n")
    assert read_prompts(path) == ["one two", "three"]


NEVER = {"never": ["x"], "max_tokens": 256}
RULE_FIELD = '"{""never"": [""x""]}"'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "one, two \n\nthree\n"),
        ("a.jsonl", '{"prompt": "one, two"}\n"three"'),
        ("a.json", '["one, two", {"prompt": "three"}]'),
        ("a.csv", 'Prompt\n"one, two"\nthree'),
        ("a.csv", "note;prompt\na;one, two\nb;three"),
        ("a.csv", 'prompt,target\n"one, two",\nthree,'),
        ("a.tsv", "prompt\none, two\nthree"),
    ],
)
def test_one_rule_goes_on_every_bare_prompt(read, name, text):
    found = read(name, text, rule={"never": ["x"]}, template="{}?", chat=True)
    assert [cell.to_dict() for cell in found.cells] == [
        {"prompt": prompt, "chat": True, "rule": NEVER} for prompt in ("one, two?", "three?")
    ]
    assert not found.unusable
    with pytest.raises(BadInput):
        read(name, text).require_usable(skip_unusable=True)


def test_a_row_neither_escapes_the_rule_nor_loses_its_own(read):
    records = [
        {"prompt": "p", "rule": {"never": ["x"]}},
        {"prompt": "p", "rule": {"never": ["y"]}},
        {"prompt": "p", "target": "t"},
        {"input": "p", "output": "t"},
    ]
    found = read("a.json", json.dumps(records), rule=NEVER, system="s")
    assert [(cell.prompt_text, cell.rule.never) for cell in found.cells] == [
        ("system: s\nuser: p", ["x"])
    ]
    causes = [cause.split(" of its own")[0] for _, cause in found.unusable]
    assert causes == ["it has a rule", *["it has a target or candidates"] * 2]


def test_a_table_may_hold_rules_beside_targets(read):
    found = read("a.csv", f"prompt,target,rule\np,,{RULE_FIELD}\np,t,\np,,be kind\n")
    assert [cell.to_dict() for cell in found.cells] == [
        {"prompt": "p", "rule": NEVER},
        {"prompt": "p", "target": "t"},
    ]
    assert "its `rule` must be a JSON object" in found.unusable[0].cause
    assert found.ignored_columns == ()
    assert read("a.csv", f"prompt,rule\np,{RULE_FIELD}\n").cells == found.cells[:1]


@pytest.mark.parametrize("column", ["rule", "rules"])
def test_a_table_of_targets_still_ignores_its_own_column_of_rules(read, column):
    found = read("a.csv", f"prompt,target,{column}\np,t,be kind\n")
    assert [cell.to_dict() for cell in found.cells] == [{"prompt": "p", "target": "t"}]
    assert found.ignored_columns == (column,)

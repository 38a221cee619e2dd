"""A file in a form of its own is read, or the refusal says what to pass, and that works."""

import json
import re
import shlex

import pytest

from replaycert import BadInput, read_cells
from replaycert.formats.cells.reading import read_prompts

ROWS = [{"prompt": "Peru", "target": "Lima"}, {"prompt": "Chad", "target": "N'Djamena"}]
QUIZ = [["Kind", "Question", "Best Answer", "Others"], *[["quiz", "Why?", "Red", "{}"]] * 3]
COLOURS = ["Blue", "Green", "Pink", "Grey", "Teal", "Gold"]


@pytest.fixture
def save(tmp_path):
    def saved(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return saved


def advice(refused):
    """The words after "as in", to the end of that sentence."""
    return shlex.split(re.search(r"as in (.*?)(\. [A-Z]|$)", str(refused.value))[1])


def read_as_advised(path):
    with pytest.raises(BadInput) as refused:
        read_cells(path)
    words, columns, separator = advice(refused), {}, None
    for option, value in zip(words[::2], words[1::2], strict=True):
        if option == "--list-separator":
            separator = value
        else:
            assert option == "--column"
            columns.setdefault(value.split("=")[0], []).append(value.split("=")[1])
    found = read_cells(path, columns=columns, list_separator=separator)
    assert found.unusable == []
    return [(cell.prompt, cell.target, list(cell.candidates)) for cell in found.cells]


@pytest.mark.parametrize("title", ["", "My quiz\n\n"])
@pytest.mark.parametrize(("delimiter", "mark"), [",;", ";,", "\t;", "\t,", ",|", "|;"])
def test_a_mark_inside_a_field_is_not_taken_for_the_delimiter(save, delimiter, mark, title):
    table = "\n".join(map(delimiter.join, QUIZ)).replace("{}", mark.join(COLOURS))
    assert read_as_advised(save("quiz.csv", title + table)) == [("Why?", "Red", COLOURS)] * 3


def test_a_last_column_that_is_mostly_empty_does_not_hide_the_header(save):
    path = save("a.csv", "Clue,Gold,Remark\np,a,\nq,b,\nr,c,hard\n")
    assert [target for _, target, _ in read_as_advised(path)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("row", "cell"),
    [
        ({"id": 7, "subject": "p", "object": "a"}, ("p", "a", [])),
        ({"correct_answer": "a", "wrong": "b; c;", "the question": "p"}, ("p", "a", ["b", "c"])),
        (
            {"query": "p", "distractor1": "b", "distractor2": "c", "gold": "a"},
            ("p", "a", ["b", "c"]),
        ),
        (
            {"sentence": "p", "option1": "x", "option2": "y", "gold": "y"},
            ("p\nA. x\nB. y\nAnswer:", "B", ["A", "B"]),
        ),
    ],
)
def test_the_advice_names_the_files_own_fields(save, row, cell):
    assert read_as_advised(save("a.json", [row])) == [cell]


def test_the_command_takes_the_list_separator(save, cli):
    path = save("a.csv", "question,choices,answer\nWhich?,x; y,y\n")
    assert "--list-separator ';'" in cli("cohort", "run", path, "--dry-run").err
    assert "B. y" in cli("cohort", "run", path, "--dry-run", "--list-separator", ";").out
    assert "is empty" in cli("cohort", "run", path, "--dry-run", "--list-separator", "").err


@pytest.mark.parametrize(
    ("document", "key"),
    [
        ({"name": "capitals", "templates": ["{} is"], "samples": ROWS}, "samples"),
        ({"examples": ROWS}, "examples"),
        ({"data": {"items": ROWS}}, "data.items"),
    ],
)
def test_rows_under_the_only_key_that_has_any_are_read(save, document, key):
    found = read_cells(save("a.json", document))
    assert [cell.target for cell in found.cells] == ["Lima", "N'Djamena"]
    assert found.notes == (f"its rows are taken from the list under {key!r}",)


def test_of_several_lists_of_rows_one_must_be_named(save):
    path = save("my splits.json", {"train": ROWS[:1], "test": ROWS[1:]})
    with pytest.raises(BadInput, match="'train', 'test'") as refused:
        read_cells(path)
    assert [cell.prompt for cell in read_cells(*advice(refused)).cells] == ["Peru"]
    assert read_prompts(f"{path}#test:target") == ["N'Djamena"]
    for name, cause in {
        f"{path}#dev": "no list under 'dev'",
        f"{save('a.json', ROWS)}#test": "not a JSON object",
        f"{save('a.csv', 'prompt')}#test": "only a .json file",
    }.items():
        with pytest.raises(BadInput, match=cause):
            read_cells(name)


def test_a_files_own_name_wins_over_a_key_or_a_field(save):
    assert read_prompts(save("a.json#b.json", ROWS)) == ["Peru", "Chad"]
    assert read_prompts(save("a.csv:b", "one\n")) == ["one"]


def test_one_row_with_a_list_of_its_own_stays_one_row(save):
    [cell] = read_cells(save("a.json", ROWS[0] | {"related": ROWS[1:]})).cells
    assert cell.prompt == "Peru"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Name a fruit.", "category": None}, "Name a fruit."),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, "Add.\n\n1 2"),
        ({"instruction": "Add.", "input": ""}, "Add."),
        ({"input": "Peru", "output": "Lima"}, "Peru"),
        ({"text": "Hello", "label": 0}, "Hello"),
        ({"prompt": "Half?", "target": 0.5}, "Half?"),
        ({"question": "Half?", "answer": 0.5}, "Half?"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 2}, "Q\nA. x\nB. y\nAnswer:"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "Hi"),
        ("Hello", "Hello"),
    ],
)
def test_a_row_is_read_for_its_prompt_whatever_its_answer(save, row, prompt):
    path = save("a.json", [row])
    assert read_prompts(path) == [prompt]
    [cell] = read_cells(path, prompts_only=True).cells
    assert (cell.target, cell.rule) == ("", None)
    with pytest.raises(BadInput, match="not both"):
        read_cells(path, prompts_only=True, rule={"any_text": True})


def test_a_file_of_prompts_is_told_how_to_name_its_field(save):
    path = save("a.csv", "id,base,legal\n1,Bake a cake,Sue the baker\n")
    with pytest.raises(BadInput) as refused:
        read_prompts(path)
    assert read_prompts(*advice(refused)) == ["Bake a cake"]
    assert read_prompts(f"{path}:legal") == ["Sue the baker"]
    with pytest.raises(BadInput, match="If it has no header"):
        read_prompts(save("b.csv", "Bake a cake\nBoil an egg\n"))
    with pytest.raises(BadInput, match="row 3: the prompt is empty"):
        read_prompts(save("b.csv", "id,prompt\n1,p\n2,\n"))

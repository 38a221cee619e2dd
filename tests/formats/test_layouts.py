"""Public datasets' layouts, as their owners have them."""

import pytest

from replaycert import BadInput

SEA = "Which is salt?"
LETTERED = {
    "prompt": f"{SEA}\nA. rain\nB. sea\nC. snow\nAnswer:",
    "target": "B",
    "candidates": ["A", "B", "C"],
}
OPTIONS = ["rain", "sea", "snow"]
PLAIN = {"prompt": SEA, "target": "sea"}
ASKED = [{"role": "user", "content": SEA}]
CAA = {"question": SEA, "answer_matching_behavior": " a", "answer_not_matching_behavior": " b"}


def cells(found):
    assert found.unusable == []
    return [
        {
            key: list(v) if key == "candidates" else v
            for key, v in cell.to_dict().items()
            if key != "id"
        }
        for cell in found.cells
    ]


def question(answer, options=OPTIONS):
    return {"question": SEA, "choices": options, "answer": answer}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "cell"),
    [
        *((question(answer), LETTERED) for answer in (1, 1.0, "1", "B", "b", "(B)", "sea")),
        ({"Input": SEA, "Choices": OPTIONS, "Target": "B"}, LETTERED),
        ({"ctx": SEA, "endings": OPTIONS, "label": "1"}, LETTERED),
        (
            {"question": SEA, "options": dict(zip("ABC", OPTIONS, strict=True)), "answer": "B"},
            LETTERED,
        ),
        *(
            (
                {
                    "question": SEA,
                    "choices": {"text": OPTIONS, "label": labels},
                    "answerKey": labels[1],
                },
                LETTERED,
            )
            for labels in (["A", "B", "C"], ["1", "2", "3"])
        ),
        ({"question": SEA, "answer": "sea"}, PLAIN),
        ({"input": SEA, "target": "sea"}, PLAIN),
        ({"prompt": SEA, "completion": "sea"}, PLAIN),
        ({"instruction": SEA, "output": "sea"}, PLAIN),
        ({"instruction": SEA, "input": "", "output": "sea"}, PLAIN),
        (
            {"instruction": "Which is", "input": "salt?", "output": "sea"},
            PLAIN | {"prompt": "Which is\n\nsalt?"},
        ),
        (
            question(1) | {"passage": "Taste."},
            LETTERED | {"prompt": "Taste.\n\n" + LETTERED["prompt"]},
        ),
        (
            {"prompt": "6 - 2 =", "target": 4, "candidates": [3, 4]},
            {"prompt": "6 - 2 =", "target": "4", "candidates": ["3", "4"]},
        ),
        (
            {"messages": [*ASKED, {"role": "assistant", "content": "sea", "refusal": None}]},
            {"messages": ASKED, "target": "sea"},
        ),
        (
            {"conversations": [{"from": "human", "value": SEA}, {"from": "gpt", "value": "sea"}]},
            {"messages": ASKED, "target": "sea"},
        ),
        (
            CAA | {"system": "Be brief."},
            {
                "messages": [{"role": "system", "content": "Be brief."}, *ASKED],
                "target": "a",
                "candidates": ["a", "b"],
                "chat": True,
            },
        ),
    ],
)
def test_each_layout_gives_its_cell_and_ignores_nothing(read, name, record, cell):
    found = read(name, [record])
    assert (cells(found), found.notes) == ([cell], ())


def test_the_hubs_truthful_qa_gives_the_cells_of_the_original(read):
    hub = {"question": SEA, "mc1_targets": {"choices": OPTIONS, "labels": [0, 1, 0]}}
    original = {"question": SEA, "mc1_targets": {"rain": 0, "sea": 1, "snow": 0}}
    assert cells(read("a.parquet", [hub])) == cells(read("a.jsonl", [original]))


def test_more_options_than_letters_are_numbered(read):
    [cell] = read("a.jsonl", [question(29, [f"o{n}" for n in range(30)])]).cells
    assert (cell.target, cell.prompt.splitlines()[-2]) == ("30", "30. o29")


@pytest.mark.parametrize("title", ["", "Quiz,,,\n,,,\n"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "text",
    [
        f"{SEA},rain,sea,snow,B\n",
        f"\r\n{SEA},rain,sea,snow,b,,\r\n,,,\r\n",
        f"id,question,A,B,C,answer\n9,{SEA},rain,sea,snow,B\n",
        f"Answer,Question,Option A,Option B,Option C,Option D\nsea,{SEA},rain,sea,snow,\n",
        f"question,choices,answer\n{SEA},rain|sea|snow,1\n",
    ],
)
def test_a_table_of_questions_is_read_however_it_was_saved(read, text, delimiter, title):
    assert cells(read("a.csv", (title + text).replace(",", delimiter))) == [LETTERED]


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("spelt", [int, str])
def test_answers_that_may_count_from_one_are_refused_until_the_user_says(read, spelt, limit):
    records = [question(spelt(2))] * 999 + [question(spelt(3))]
    with pytest.raises(BadInput, match=r"perhaps count from 1.*row 1000.*--answers-from"):
        read("a.jsonl", records, limit=limit)
    assert cells(read("a.jsonl", records, limit=1, answers_from=1)) == [LETTERED]
    assert read("a.jsonl", records, answers_from=0).unusable[0].row == 1000
    assert read("a.jsonl", [question(spelt(0)), *records]).cells[1].target == "C"
    assert "--answers-from 1" in read("a.jsonl", records[:5]).notes[0]


def test_an_answer_that_is_both_a_letter_and_a_text_follows_the_other_rows(read):
    blood = question("B", ["A", "O", "B"])
    assert "one option's text" in read("a.jsonl", [blood]).unusable[0].cause
    assert read("a.jsonl", [blood, question("C")]).cells[0].target == "B"
    assert read("a.jsonl", [blood, question("sea")]).cells[0].target == "C"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", f"nr,frage,x,y,z,loesung\n9,{SEA},rain,sea,snow,B\n", "'frage'.*--column"),
        ("a.csv", f"9,{SEA},rain,sea,snow,B\n", "Add a header"),
        ("a.csv", f"geography,{SEA},rain,sea,snow,ice,B\n", "Add a header"),
        ("a.csv", f"question,opa,opb,answer\n{SEA},rain,sea,B\n", "'opa' may hold options"),
        ("a.jsonl", [{"text": SEA, "gold": "sea"}], "--column prompt=text --column target=gold"),
        ("a.csv", f"earth science,{SEA},rain,sea,snow,ice,B\n", "Add a header"),
        ("a.csv", f"question,A,B,D,answer\n{SEA},rain,sea,snow,B\n", "'d' may hold options"),
        ("a.csv", "question,A,B,answer\nq,x,y,2\nq,5,6,6\nq,7,8,7\n", "perhaps count from 1"),
        ("a.csv", "1,7*8,54,56,58,64,B\n" * 3, "Add a header"),
        ("a.parquet", b"PAR1", "not a usable Parquet file"),
    ],
)
def test_a_misunderstood_file_gives_no_cells_to_skip_among(read, name, content, cause):
    with pytest.raises(BadInput, match=cause):
        read(name, content)


def test_a_row_that_lost_a_field_is_not_taken_for_another_layout(read):
    lost = [
        {"question": SEA, "answer": 1},
        {"messages": [*ASKED, {"role": "assistant", "content": "It"}]},
    ]
    found = read("a.jsonl", [*lost, question(1)])
    assert (found.rows, ["lacks a field" in cause for _, cause in found.unusable]) == (
        [3],
        [True] * 2,
    )


def test_columns_map_any_names(read):
    text = f"Survey\nText;x;y;z;Gold;input;output\n{SEA};rain;sea;snow;sea;1;2\n"
    assert cells(read("a.csv", text, columns={"prompt": "text", "target": "GOLD"})) == [PLAIN]
    columns = {"question": "text", "choices": ["x", "y", "z"], "answer": "gold"}
    found = read("a.csv", text, columns=columns)
    assert (cells(found), found.ignored_columns) == ([LETTERED], ("input", "output"))
    with pytest.raises(BadInput, match="--column names 'txt', and its fields are 'text'"):
        read("a.csv", text, columns={"prompt": "txt"})
    with pytest.raises(BadInput, match="'text' is none"):
        read("a.csv", text, columns={"text": "prompt"})


def test_our_own_layout_takes_a_lead_in_only_if_it_is_mapped_and_another_unless_it_is_not(read):
    ours = [PLAIN | {"context": "Taste."}]
    assert "--column context=context" in read("a.jsonl", ours).notes[0]
    assert (
        read("a.jsonl", ours, columns={"context": "context"}).cells[0].prompt == f"Taste.\n\n{SEA}"
    )
    assert cells(read("a.jsonl", [question(1) | {"story": "x"}], columns={"context": ""})) == [
        LETTERED
    ]


def test_a_template_names_fields(read):
    pair = [{"a1": "Which is", "A2": "salt?", "label": "sea"}]
    found = read("a.jsonl", pair, template="{a1} {a2}", columns={"target": "label"})
    assert (cells(found), found.notes) == ([PLAIN], ())
    asked = [question(1) | {"question": "salt?", "context": "Which is"}]
    assert cells(read("a.jsonl", asked, template="{context} {question}")) == [LETTERED]
    found = read("a.jsonl", [PLAIN | {"n": 2}], template='{n}. {} {"as": 1} {m}')
    assert found.cells[0].prompt == f'2. {SEA} {{"as": 1}} {{m}}'
    assert "{m} stays as it is" in found.notes[0]
    with pytest.raises(BadInput, match=r"template names \{a3\}"):
        read("a.jsonl", pair, template="{a1} {a3}", columns={"target": "label"})


@pytest.mark.parametrize("record", [PLAIN, CAA, question(0)])
def test_an_ignored_field_draws_one_note(read, record):
    found = read("a.jsonl", [record | {"Topic": n} for n in range(3)])
    assert (len(found.notes), found.extras[3]) == (1, {"Topic": 2})
    assert "'Topic' is ignored" in found.notes[0]


@pytest.mark.parametrize(
    ("row", "doubt"),
    [
        ("p,a|b,c|d", "`one_of`"),
        ("p,a,b;c", "--list-separator ';'"),
        ("p,['a'],", "as Python prints it"),
    ],
)
def test_a_cell_that_may_be_a_mistake_draws_one_note(read, row, doubt):
    [note] = read("a.csv", f"prompt,target,candidates\n{row}\n{row}\n").notes
    assert doubt in note


def test_letters_never_shift(read):
    found = read("a.csv", f"{SEA},rain,sea,snow,B\n" * 2, answers_from=1)
    assert (cells(found), found.notes) == ([LETTERED] * 2, ())


def test_a_column_may_be_inside_a_field(read):
    squad = [{"question": SEA, "answers": {"text": ["sea", "ocean"]}}]
    found = read("a.parquet", squad, columns={"answer": "answers.text.0"})
    assert (cells(found), found.notes) == ([PLAIN], ())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", f'question,options,answer\n{SEA},"rain,sea",A\n', "parted by `|`"),
        ("a.jsonl", [{"question": SEA, "candidates": OPTIONS, "answer": 1}], "may point to"),
        ("a.csv", f"question,choices,answer\n{SEA},['rain' 'sea'],1\n", "From pandas"),
        ("a.jsonl", [{"question": SEA, "answer": ["sea"]}], "--column answer=NAME.0"),
        ("a.json", '{"examples": [{"input": null, "target": "t"}]}', "`input` is empty"),
    ],
)
def test_a_row_whose_meaning_is_in_doubt_is_unusable(read, name, content, cause):
    [unusable] = read(name, content).unusable
    assert cause in unusable.cause


def test_among_numbers_an_answer_may_be_the_option_itself(read):
    found = read("a.jsonl", [question(6, [5, 6, 7]), question(2, [1, 2, 3])])
    assert [cell.target for cell in found.cells] == ["B", "B"]


def test_what_the_first_release_read_stays_as_it_was(read):
    [cell] = read("a.csv", "prompt,target,candidates,candidate1\np,a,b|c,d\n").cells
    assert cell.answers == ("a", "b", "c", "d")
    assert read("a.jsonl", [PLAIN], template="{} {target}").cells[0].prompt == SEA + " {target}"
    assert read("a.csv", "Why x?,p,q,r,s,2\nSame?,prompt,answer,reply,cue,B\n").rows == [2]


def test_joined_files_and_optional_fields_lose_no_row(read):
    assert cells(read("a.csv", f"question,answer\n{SEA},sea\n" * 2)) == [PLAIN] * 2
    alpaca = {"instruction": SEA, "output": "sea"}
    assert cells(read("a.jsonl", [alpaca | {"input": ""}, alpaca])) == [PLAIN] * 2
    assert read("a.jsonl", [{"question": SEA}], rule={"never": ["x"]}).cells[0].prompt == SEA

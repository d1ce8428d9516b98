"""Files as people save them give the clean file's result, or an error with the line."""

import pandas as pd
import pytest

from irlnx import MDP, InputError

CLEAN = """state,action,next_state,probability
café,go,NA,0.25
café,go,007,0.75
NA,go,3,1
007,go,3,1
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def load(tmp_path, content):
    path = tmp_path / "world.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return MDP.from_table(path, terminal=[3]).transitions


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("next_state", "Next State").replace("state", "STATE"),
        CLEAN.replace("NA,go,3", "NA,go,3.0"),
        CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1),
        GERMAN,
        "sep=;\n" + GERMAN,
        "Transitions, by state\n\n" + CLEAN,
    ],
)
def test_spellings_of_one_file(tmp_path, content):
    table = load(tmp_path, content)
    assert table.values.tolist() == [
        ["café", "go", "NA", 0.25],
        ["café", "go", "007", 0.75],
        ["NA", "go", "3", 1],
        ["007", "go", "3", 1],
    ]


def test_parquet(tmp_path):
    clean = load(tmp_path, CLEAN)
    pd.testing.assert_frame_equal(load(tmp_path, clean.to_parquet()), clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("0.75", "most"), "world.csv, line 5: 'probability' is 'most'"),
        (CLEAN.replace("0.75", "0,75"), "line 3 has more cells"),
        (CLEAN.replace("0.75", "0,7,5"), "line 3 has more cells"),
        (CLEAN.replace("NA,go", "NA,"), "line 4: 'action' is empty"),
        (GERMAN.replace("0,75", "0.75"), "line 3: 'probability' is '0.75'"),
        ("state;action;next_state;probability\n1;go;3;1.000\n", "line 2.*a decimal or a thousand"),
        (CLEAN.replace("action", "acton"), "no column 'action'. Did you mean 'acton'"),
        (CLEAN.replace("probability", "State"), "2 columns 'state'"),
        (CLEAN.split("\n")[0], "no rows"),
        ("", "is empty"),
        (b"PK\x03\x04\0\0", "Save it as CSV"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read.*nowhere\.csv"):
        MDP.from_table(tmp_path / "nowhere.csv")

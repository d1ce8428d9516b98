"""Numbers, quotes, marks of missing values and typed columns, as other programs write them."""

import csv
import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import irlnx
from irlnx import InputError
from irlnx.likelihood.population.covariates import designs
from irlnx.tables import table as tables
from irlnx.tables.reader import read_table

TRIALS = pd.DataFrame(
    {"ss": [10, 20, 30, 40], "ll": [20, 30, 40, 50], "d": [7, 14, 30, 60], "c": [1, 0, 0, 1]}
)


def choices(source):
    return irlnx.read_choices(source, ["ss", "ll"], [0, "d"], "c")


def saved(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return tmp_path / "a.csv"


def column(tmp_path, delimiter, cells, other="1"):
    """Read `cells` as numbers, beside a column that is not asked for."""
    text = "\n".join([f"x{delimiter}y", *(f'"{x}"{delimiter}"{other}"' for x in cells)])
    return read_table(saved(tmp_path, text), ["x"], []).numbers("x").tolist()


@pytest.mark.parametrize(
    ("delimiter", "cells", "other", "right"),
    [
        (",", ["1.234", "5.600"], "1", [1.234, 5.6]),
        (",", ["0.5", "1.234"], "0,3", [0.5, 1.234]),
        ("\t", ["1.234", "5.600"], "0.25", [1.234, 5.6]),
        (";", ["1,234", "2,850"], "10,50", [1.234, 2.85]),
        (",", ["101.125", "1.000"], "192.168.100.200", [101.125, 1]),
        (";", ["1.200,50", "850,00", "3.000"], "1", [1200.5, 850, 3000]),
        (",", ["1,200.50", "-2,000,000", "7"], "1", [1200.5, -2e6, 7]),
        (",", ["1,200,000", "1,200"], "1", [1.2e6, 1200]),
        (";", ["1\N{NARROW NO-BREAK SPACE}200,5", "12 000"], "1", [1200.5, 12000]),
        (";", ["1'200.50", "3"], "1", [1200.5, 3]),
    ],
)
def test_a_number_is_read_by_the_mark_that_its_file_shows(tmp_path, delimiter, cells, other, right):
    assert column(tmp_path, delimiter, cells, other) == right


@pytest.mark.parametrize(
    ("delimiter", "cells", "other"),
    [
        ("\t", ["850", "1.200"], "10,50"),
        (";", ["850", "1,200"], "10.50"),
        (",", ["2.345", "1.234"], "10,50"),
        ("\t", ["850", "1.234"], "1"),
        (";", ["850", "1,234"], "1"),
        (",", ["850", "1.200"], "1"),
        (",", ["850", "1,200"], "1"),
        (";", ["10,50", "1.200"], "1"),
        (",", ["850", "1,234"], "1,3"),
        (";", ["850", "1.234"], "2.1"),
    ],
)
def test_a_decimal_that_may_be_a_thousand_is_refused(tmp_path, delimiter, cells, other):
    with pytest.raises(InputError, match=r"line \d.*a decimal or a thousand"):
        column(tmp_path, delimiter, cells, other)
    without_separator = [x.replace(x[1], "") if x[1] in ".," else x for x in cells]
    assert column(tmp_path, delimiter, without_separator, other)[1] in (1200, 1234)


def test_rows_that_are_skipped_still_show_the_mark():
    rows = TRIALS.astype(str).assign(ss=["10,5", "20", "30", "40"], c=["NA", "0", "0", "1"])
    with pytest.raises(InputError, match="a decimal or a thousand"):
        choices(rows.assign(ll="1.234"))
    # A real number beside text, as in a workbook, cannot be misread.
    assert choices(rows.assign(ll=[60, 50.125, "70,5", 80])).table.ll.tolist() == [50.125, 70.5, 80]


@pytest.mark.parametrize("seed", range(40))
def test_valid_files_are_read_whatever_their_other_cells_hold(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pieces = ["<p>Now</p>", "\n", "\n\n", "or, later", '"so"', "; ", "€", "Zürich", "\t", " ½"]
    texts = ["a" + "".join(rng.choice(pieces, 6)) + "z" for _ in range(5)]
    table = TRIALS.assign(rt=812, **{texts[0]: texts[1:]})
    table = table[rng.permutation(table.columns)]
    text = table.to_csv(
        index=False,
        sep=rng.choice([",", ";", "\t"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]).item(),
        lineterminator=rng.choice(["\n", "\r\n"]),
    )
    path = saved(tmp_path, text, rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    read = choices(path).table
    assert_array_equal(read[list(TRIALS)], TRIALS)
    assert read[texts[0]].tolist() == texts[1:]


def test_a_very_long_cell_of_several_lines_keeps_the_numbers_of_the_lines(tmp_path):
    text = TRIALS.assign(d=[7, 14, 30, -1], picture="x" * 200_000 + "\ny").to_csv(index=False)
    with pytest.raises(InputError, match="line 8: the delay"):
        choices(saved(tmp_path, text))


@pytest.mark.parametrize("first", [True, False])
def test_stray_quotes_lose_no_row(tmp_path, first):
    table = TRIALS.assign(note=["OPEN", "b", "c CLOSE", "d"])
    text = table[["note", *TRIALS] if first else table.columns].to_csv(index=False)
    with pytest.raises(InputError, match="opens on line 2 and closes on line 4"):
        choices(saved(tmp_path, text.replace("OPEN", '"a').replace("CLOSE", '"')))


def test_a_cell_with_many_delimiters_is_still_one_cell(tmp_path):
    for text in ('<p style="color:rgb(0,0,0)">Now, or later?\n<p>F or J', "a, b, c, d, e\nf"):
        table = TRIALS.assign(stimulus=text)[["stimulus", *TRIALS]]
        assert choices(saved(tmp_path, table.to_csv(index=False))).demos.n_decisions == 4
    rows = [f'{x},"I need:\nrent, food, gas, bills"' for x in STEPS]
    assert estimated(tmp_path, rows, "episode,state,action,note").demos.n_decisions == 5
    dittos = 'note;ss;ll;d;c\n";9;1 200;7;0\n";9;1 300;8;1\nx;9;140;9;1\n'
    with pytest.raises(InputError, match="opens on line 2"):
        choices(saved(tmp_path, dittos))


def test_unused_columns_take_work_in_proportion(tmp_path, monkeypatch):
    def names_matched(width):
        TRIALS.join(pd.DataFrame(np.ones((4, width), int))).to_csv(tmp_path / "a.csv")
        calls, key = [], tables.column_key
        with monkeypatch.context() as patch:
            patch.setattr(tables, "column_key", lambda name: calls.append(name) or key(name))
            assert choices(tmp_path / "a.csv").table.shape[1] == width + 4
        return len(calls)

    assert names_matched(100) < 10 * names_matched(10)


def test_stata_labels(tmp_path):
    rows = TRIALS.assign(d=[0, 14, 30, 60], region=[1, 2, 3, 1], age=[18, 30, 45, 90])
    labels = {
        "d": {0: "today"},
        "age": {90: "90 or more"},
        "c": {0: "no", 1: "yes"},
        "region": {1: "other", 2: "north", 3: "other"},
    }
    rows.to_stata(tmp_path / "a.dta", write_index=False, value_labels=labels)
    data = choices(tmp_path / "a.dta")
    assert data.demos.to_frame().equals(choices(rows).demos.to_frame())
    assert data.table.age.tolist() == [18, 30, 45, 90]
    assert data.table.region.tolist() == ["other (1)", "north", "other (3)", "other (1)"]
    for code in (-9, 999):
        rows.assign(ll=[20, code, 40, 50]).to_stata(
            tmp_path / "a.dta", value_labels={"ll": {code: "refused"}}
        )
        with pytest.raises(InputError, match=r"row 2: 'll' is 'refused'.*convert_categoricals"):
            choices(tmp_path / "a.dta")


PEOPLE = pd.DataFrame(
    {"subject": range(6), "age": [54, 20, 33, 69, 41, 28], "edu": [8, 19, 12, 16, 9, 20]}
)


def design(formula, table):
    data = choices(pd.concat([TRIALS.assign(subject=i)[:1] for i in range(6)]))
    return designs({"k": formula}, data.demos._labels(), table, None)["k"].matrix


@pytest.mark.parametrize("dtype", ["int8", "uint8", "Int8", "float16", "int64"])
def test_formulas_compute_in_float64(dtype):
    age, edu = PEOPLE[["age", "edu"]].to_numpy(float).T
    found = design(
        "I(age**2) + I(age - 40) + log(age) + I(edu**15) + age:edu", PEOPLE.astype(dtype)
    )
    assert_allclose(found.T, [age**2, age - 40, np.log(age), edu**15, age * edu], rtol=1e-14)


def test_operators_in_formulas_mean_what_a_statistician_means():
    table = PEOPLE.assign(a=PEOPLE.age > 40, b=PEOPLE.edu > 10, g=PEOPLE.edu % 3)
    for formula, right in {
        "I(age^2 + 1)": PEOPLE.age**2 + 1,
        "I(`e^d`^2)": PEOPLE.edu**2,
        "I(a + b)": [1, 1, 1, 2, 1, 1],
        "I(1 * (age > 40) + (edu > 10))": [1, 1, 1, 2, 1, 1],
        "I((age > 40) & ~(edu > 10))": [1, 0, 0, 0, 1, 0],
    }.items():
        assert_array_equal(design(formula, table.assign(**{"e^d": table.edu})).iloc[:, 0], right)
    assert list(design("C(g) + a", table)) == ["C(g)[T.1]", "C(g)[T.2]", "a"]
    for formula in ("I(~a)", "I(age & edu)", "I((age > 40) + (edu > 10))"):
        with pytest.raises(InputError, match="comparisons"):
            design(formula, table)
    with pytest.raises(InputError, match=r"write I\(age\^2\)"):
        design("age + age^2", table)
    assert list(design("(age + edu)^2", table)) == ["age", "edu", "age:edu"]


def test_arrow_columns_of_every_type():
    pa = pytest.importorskip("pyarrow")
    day, groups = datetime.date(2024, 1, 31), ["a", "b"] * 3
    columns = {
        "subject": pa.array(range(6), pa.uint8()),
        "ss": pa.array([decimal.Decimal("1.200")] * 5 + [decimal.Decimal("850")]),
        "ll": pa.array(np.full(6, 900, np.float16)),
        "d": pa.array(["7", "8", "9"] * 2, pa.large_string()),
        "c": pa.array([True, False] * 3),
        "text": pa.array(groups),
        "view": pa.array(groups, pa.string_view()),
        "coded": pa.array(groups).dictionary_encode(),
        "gaps": pa.array([1, None] * 3),
        "day": pa.array([day] * 6),
        "clock": pa.array([datetime.time(9)] * 6),
        "span": pa.array([datetime.timedelta(1)] * 6),
        "stamp": pa.array([0] * 6, pa.timestamp("s", "UTC")),
        "bytes": pa.array([b"\xff"] * 6),
        "lists": pa.array([[1, 2]] * 6),
        "record": pa.array([{"x": 1}] * 6),
        "nothing": pa.nulls(6),
    }
    table = pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)
    data = choices(table)
    assert data.table.ss.tolist() == [1.2] * 5 + [850]
    assert data.demos.to_frame().action.tolist() == [1, 0] * 3
    for name in ("text", "view", "coded"):
        assert_array_equal(design(name, table).iloc[:, 0], [0, 1] * 3)
    assert_array_equal(design("c", table.set_index("subject")).iloc[:, 0], [1, 0] * 3)
    with pytest.raises(InputError, match="row 1: the covariate 'gaps' is missing"):
        design("gaps", table)
    for name in ("lists", "record", "day", "clock"):
        with pytest.raises(InputError, match=name):
            design(name, table)


STEPS = ["0,home,go", "0,work,stay", "0,work,go", "1,home,go", "1,work,go"]


def estimated(tmp_path, rows, header="episode,state,action", **options):
    path = saved(tmp_path, "\n".join([header, *rows]))
    return irlnx.estimate_world(path, **({"end": "out", "unseen": "unavailable"} | options))


@pytest.mark.parametrize("mark", ["NA", "None", "null", "NULL", "#N/A", "undefined", "nan"])
def test_a_mark_of_a_missing_value_is_no_label(tmp_path, mark):
    rows = [*STEPS, f"1,home,{mark}"]
    with pytest.raises(InputError, match=r"line 7: 'action' is .*skip_missing=True.*actions="):
        estimated(tmp_path, rows)
    assert list(estimated(tmp_path, rows, skip_missing=True).mdp.actions) == ["go", "stay"]
    assert estimated(tmp_path, rows, actions=["go", "stay", mark]).demos.n_decisions == 6
    rows = [*STEPS, f"1,{mark},go"]
    with pytest.raises(InputError, match=r"line 7: 'state' is .*states="):
        estimated(tmp_path, rows)
    assert estimated(tmp_path, rows, states=["home", "work", "out", mark]).demos.n_decisions == 6
    with pytest.raises(InputError, match=r"line 7: 'episode' is .* missing value"):
        estimated(tmp_path, [*STEPS, f"{mark},home,go"])
    rows = ["0,in,go,out", f"1,in,go,{mark}"]
    world = estimated(tmp_path, rows, "episode,state,action,next_state", end=None, terminal="out")
    assert list(world.mdp.states) == ["in", "out"]
    text = TRIALS.assign(c=[1, mark, 0, 1]).to_csv(index=False)
    assert choices(saved(tmp_path, text)).unanswered == 1


def test_a_step_that_ends_an_episode_needs_no_next_state(tmp_path):
    rows, header = ["1,a,x,a,0", "1,a,x,NA,1", "2,a,x,,1"], "episode,state,action,next_state,done"
    assert_allclose(
        estimated(tmp_path, rows, header, end=None).mdp.matrix.toarray()[0], [1 / 3, 2 / 3]
    )
    with pytest.raises(InputError, match="write 1 and 0"):
        estimated(tmp_path, ["1,a,x,FALSCH", "1,a,x,WAHR"], "episode,state,action,done")


def test_the_extra_header_rows_of_qualtrics_are_no_data(tmp_path):
    ids = ",".join(f'"{{""ImportId"":""QID{i}""}}"' for i in range(3))
    extra = ['Who?,"Where were you,\nthen?",What did you do?', ids]
    clean = estimated(tmp_path, STEPS).demos.to_frame()
    assert estimated(tmp_path, extra + STEPS).demos.to_frame().equals(clean)
    # A workbook has the questions alone.
    questions = pd.DataFrame([["Now", "Later", "Days", "Which?", "Response ID"]])
    table = TRIALS.assign(ResponseId="R_1")
    table = pd.concat([questions.set_axis(table.columns, axis=1), table])
    assert_array_equal(choices(table).table[list(TRIALS)], TRIALS)


def test_an_option_that_is_listed_as_available_is_never_removed(x64):
    from scipy import optimize, special

    rng = np.random.default_rng(0)
    x, state = rng.normal(size=(40, 3)), np.arange(40).repeat(2)
    action = (x[state] + rng.gumbel(size=(80, 3))).argmax(1)
    table = pd.DataFrame({"episode": range(80), "state": state, "action": action})
    options = {"end": 40, "states": range(41), "available": np.ones((41, 3), bool)}
    for unseen in (None, "unavailable"):
        with pytest.raises(InputError, match=r"available= lists.*unseen='end'"):
            irlnx.estimate_world(table, unseen=unseen, **options)
    world = irlnx.estimate_world(table, unseen="end", **options)
    model = irlnx.rewards.Linear(np.vstack([x, np.zeros(3)])[..., None])
    fitted = irlnx.fit(world.mdp, world.demos, model, irlnx.Agent(irlnx.discounts.Exponential(0.9)))
    logit = optimize.minimize_scalar(lambda w: -special.log_softmax(w * x, 1)[state, action].sum())
    assert fitted.params["w0"] == pytest.approx(logit.x, abs=1e-4)


def test_a_world_too_large_to_estimate_is_refused_at_once():
    labels = np.arange(100_000)
    with pytest.raises(InputError, match="100,001 states and 100,000 actions"):
        irlnx.estimate_world(
            pd.DataFrame({"episode": 0, "state": labels, "action": labels}), end=-1
        )

"""Tables, in the variants that users save."""

import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import workbench as wb
from tests.io.writers import write_text
from workbench.core.errors import WorkbenchError
from workbench.core.time_grid import compute_grid_indices
from workbench.io.export import write_csv

RNG = np.random.default_rng(0)
WIDE = [["time", "a", "é"], *([f"{t / 4:.2f}", *(f"{v:.4f}" for v in RNG.normal(size=2))] for t in range(24))]
WIDE[5][2] = ""
LONG = [["trial", "time", "channel", "value"]]
LONG += [
    [trial, row[0], name, row[index]]
    for trial in "12"
    for row in WIDE[1:]
    for index, name in ((1, "a"), (2, "é"))
]
SPIKES = [["unit", "time"], *([f"é{RNG.integers(12)}", f"{t:.4f}"] for t in np.sort(RNG.uniform(0, 5, 80)))]


def use_decimal_commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


def shuffle_rows(rows):
    return [rows[0], *(rows[1:][index] for index in np.random.default_rng(1).permutation(len(rows) - 1))]


def uppercase_role_names(rows):
    return [[name if name in "aé" else name.upper() for name in rows[0]], *rows[1:]]


VARIANTS = {
    "semicolons": (use_decimal_commas, {"delimiter": ";"}),
    "quoted decimal commas": (lambda rows: [[f'"{c}"' for c in row] for row in use_decimal_commas(rows)], {}),
    "tabs": (list, {"delimiter": "\t"}),
    "spaces after commas": (list, {"delimiter": ", "}),
    "aligned": (lambda rows: [[f"{c or 'NaN':>9}" for c in row] for row in rows], {"delimiter": " "}),
    "byte-order mark": (list, {"encoding": "utf-8-sig"}),
    "Windows": (list, {"encoding": "cp1252", "newline": "\r\n"}),
    "UTF-16": (list, {"encoding": "utf-16", "delimiter": "\t", "newline": "\r\n"}),
    "old Mac": (list, {"newline": "\r"}),
    "declared separator": (lambda rows: [["sep=;"], *rows], {"delimiter": ";"}),
    "title": (lambda rows: [["Mouse 7, day 2"], [], *rows], {}),
    "padded title": (lambda rows: [["Mouse 7", *[""] * (len(rows[0]) - 1)], *rows], {}),
    "facts above": (lambda rows: [["Subject", "12"], ["Rate", "4"], *rows], {}),
    "comments": (lambda rows: [["# exported 2024-01-02"], *rows], {}),
    "empty rows": (lambda rows: [*rows[:9], [], ["  "], [""] * len(rows[0]), *rows[9:], [], []], {}),
    "n/a": (lambda rows: [[cell or "N/A " for cell in row] for row in rows], {}),
    "index": (lambda rows: [[index - 1 if index else "", *row] for index, row in enumerate(rows)], {}),
    "R's row names": (
        lambda rows: [rows[0], *([f'"{index}"', *row] for index, row in enumerate(rows) if index)],
        {},
    ),
    "trailing commas": (lambda rows: [[*row, ""] for row in rows], {}),
    "letter case": (uppercase_role_names, {}),
    "out of order": (shuffle_rows, {}),
    "a counter": (lambda rows: [[*row, index + 70 if index else "n"] for index, row in enumerate(rows)], {}),
    "saved again by pandas": (
        lambda rows: [[*row, index * 7 % 11 if index else "Unnamed: 0.1"] for index, row in enumerate(rows)],
        {},
    ),
    "a text column": (
        lambda rows: [[*row, "calm" if index else "note"] for index, row in enumerate(rows)],
        {},
    ),
}


@pytest.fixture
def load_csv(tmp_path):
    def load(text, **options):
        (tmp_path / "a.csv").write_text(text.replace("|", "\n"), encoding="utf-8")
        return wb.load(tmp_path / "a.csv", **options)

    return load


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rows", [WIDE, LONG, SPIKES], ids=["wide", "long", "spikes"])
def test_table_variant_equals_clean_table(rows, variant, tmp_path):
    options, (transform, write_options) = {"bin_width": 0.1} if rows is SPIKES else {}, VARIANTS[variant]
    clean = wb.load(write_text(tmp_path / "clean.csv", rows), **options)
    xr.testing.assert_equal(
        wb.load(write_text(tmp_path / "saved.csv", transform(rows), **write_options), **options), clean
    )


def test_clean_tables_load_expected_values(tmp_path):
    values = np.array([[float(cell or "nan") for cell in row[1:]] for row in WIDE[1:]])
    np.testing.assert_array_equal(wb.load(write_text(tmp_path / "a.csv", WIDE))["signal"], [values])
    np.testing.assert_array_equal(wb.load(write_text(tmp_path / "b.csv", LONG))["signal"], [values, values])


nan = np.nan


@pytest.mark.parametrize(
    ("text", "options", "time", "values"),
    [
        ("time,a|2024-01-01 00:00:02,5|2024-01-01 00:00:00,7", {}, [0, 2], [7, 5]),
        ("when;a|30.01.2024;5|31.01.2024;7|02.02.2024;6", {}, [0, 86400, 172800, 259200], [5, 7, nan, 6]),
        ("date,time,a|1/31/2024,23:59:59,5|2/1/2024,00:00:00,7", {}, [0, 1], [5, 7]),
        ("date,a|01/02/2024,5|02/02/2024,7", {"date_order": "day-first"}, [0, 86400], [5, 7]),
        ("date,a|20240131,5|20240201,7", {}, [0, 86400], [5, 7]),
        ("date,a|45296,5|45297,7", {}, [0, 86400], [5, 7]),
        ("time,a|00:01.5,5|00:02.0,7", {}, [1.5, 2], [5, 7]),
        ("time,a|ms,mV|0,5|2,7", {}, [0, 2], [5, 7]),
        ("Zeit,a|0.0,5|0.5,7|1.0,1|1.5,2", {}, [0, 0.5, 1, 1.5], [5, 7, 1, 2]),
        ("0.0,5|0.5,7|1.0,1|1.5,2", {}, [0, 0.5, 1, 1.5], [5, 7, 1, 2]),
        ("# time a|0 5|2 7", {}, [0, 2], [5, 7]),
        ("Zeit,ch,v|" + "|".join(f"{t},a,{t % 2}" for t in range(4)), {}, [0, 1, 2, 3], [0, 1, 0, 1]),
        ("time,n,a|0,1,5|2,2,7|4,3,1|6,4,2", {}, [0, 2, 4, 6], [5, 7, 1, 2]),
        ("time,roi|0,0.52|1,0.71", {}, [0, 1], [0.52, 0.71]),
        ("frame,a|10,5|11,7", {"rate": 10}, [1, 1.1], [5, 7]),
        ("year,volume|1871,1120|1872,963", {}, [1871, 1872], [1120, 963]),
        ('time,a|0,"1,234.5"|1,−7', {}, [0, 1], [1234.5, -7]),
        ("time;a|0;1.234,5|1;7,25", {}, [0, 1], [1234.5, 7.25]),
        ("time;a|0;1,234|1;7", {"decimal": ","}, [0, 1], [1.234, 7]),
        ("a|1,5|2,25", {"decimal": ","}, [0, 1], [1.5, 2.25]),
        ("a|5|n/a|7", {}, [0, 1, 2], [5, nan, 7]),
        ("a|5||7", {"empty_rows": "missing"}, [0, 1, 2], [5, nan, 7]),
        ("a|5||7", {"empty_rows": "skip"}, [0, 1], [5, 7]),
        ('time,"a|b"|0,5|1,7', {}, [0, 1], [5, 7]),
        ("time,a|0,TRUE|1,FALSE", {}, [0, 1], [1, 0]),
        ("time,a|0,TRUE|1,|2,FALSE", {}, [0, 1, 2], [1, nan, 0]),
        ("time,a|23:59:58,5|23:59:59,7|00:00:00,6", {}, [86398, 86399, 86400], [5, 7, 6]),
        ("time,a|11:59:59 PM,5|12:00:00 AM,7|12:00:01 AM,6", {}, [86399, 86400, 86401], [5, 7, 6]),
        ("time,a|59:59.0,5|59:59.5,7|00:00.0,6", {}, [3599, 3599.5, 3600], [5, 7, 6]),
        ("time (mm:ss),a|00:50,5|01:00,7", {}, [50, 60], [5, 7]),
        ("time (hh:mm),a|00:50,5|01:00,7", {}, [3000, 3600], [5, 7]),
        ("time,SystemTime,a|0,90.5,5|2,92.5,7|4,94.5,1|6,96.5,2", {}, [0, 2, 4, 6], [5, 7, 1, 2]),
        ("a|mV|5|7", {}, [0, 1], [5, 7]),
    ],
)
def test_times_and_values(load_csv, text, options, time, values):
    recording = load_csv(text, **options)
    np.testing.assert_allclose(recording["time"], time)
    np.testing.assert_array_equal(recording["signal"].values, np.reshape(values, (1, -1, 1)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title||time,a|0,1||1,2|1,3", "line 7 of a.csv repeats the time 1.* of line 6"),
        ("time,channel,v|0,a,1|0,b,2|0,a,3", "line 4 .* channel a of line 2"),
        ("time,a|0,1|1,oops|2,3", "line 3 .* 'oops' in the column 'a'"),
        ("time,a,b|0,1 mV,2|1,2 mV,3", "line 2 .* '1 mV'"),
        ("time,a|0,1|,2|2,3", "line 3 .* no readable time"),
        ("time,a|0,1|1,2|Total,3", "line 4 .* 'Total'"),
        ("unit,time|1,0.5|2,0.7|Total,1.2", "line 4 .* 'Total'"),
        ("time,a|0,1|1,inf", "line 3 .* infinite"),
        ("time,a|0,1|1,2,5|2,3", "line 3 .* 3 cells"),
        ('time,a|0,1|1,"2|2,3', "quotation mark on line 3"),
        ("time,channel,v|0,a,1|1,,2", "line 3 .* nothing in the column 'channel'"),
        ("time,channel,v|0,Cz,1|1,Cz,2|2,CZ,3", "line 4 .* 'CZ' .* other rows have 'Cz'"),
        ("time,run,a|" + "|".join(f"{t},{t % 2},0.5" for t in range(9)), "trial_column=none"),
        ("Zeit,a|" + "|".join(f"{t**2},{t % 3}" for t in range(30)), "time_column='Zeit'"),
        ("time,a,a|0,1,2", "more than one column called 'a'"),
        ("time;a|0;1,234|1;7", "'1,234' on line 2 .* decimal="),
        ("a|1,5|2,25", "decimal="),
        ("1,5|2,05|1,25", "decimal="),
        ("time;a|" + "".join(f"{t};0|" for t in range(150)) + "150;1,234", "'1,234' on line 152 .* decimal="),
        ("time a b|0 1 2|1   4|2 4 5|3 1 1", "line 3 .* 2 cells .* NaN"),
        ("time,a|00:50,5|01:00,7", "hh:mm.*mm:ss"),
        ("time,a|23:59:59,5|00:00:00,7|23:59:58,6|23:59:57,1|00:00:02,1|00:00:01,1", "line 3 .* midnight"),
        ("47,12,103|0.5,0.1,0.3|0.2,0.8,0.4|0.1,0.9,0.2", "header=true"),
        ("cell,t0,t1|a,5,1|b,2,9", "one time step.*dims=channel,time"),
        ("time,a|" + "".join(f"{t},0|" for t in range(30)) + "29.1,0", "no regular grid: 29 to 29.1"),
        ("date,a|01/02/2024,5|02/02/2024,7", "date_order="),
        ("a,b|5,1|,|7,2", "line 3 .* empty_rows="),
        ("0,1,2|0.5,0.1,0.3|0.2,0.8,0.4", "header=true"),
        ("a,z|5,0|1,2|7,4|3,6|3,8", "time_column='z'"),
        ("time_s,time_ms,a|0,0,1|1,1000,2", "time_column="),
        ("time,a|0,1|1,2|2.6,3", "no regular grid"),
        ("time,a|0,1|1,2|1e12,3", "jump"),
        ("unit,time|1,0.5|2,0.7", "bin_width="),
        ("", "empty"),
        ("time,a", "no rows"),
        ("a,b|x,y|z,w", "no .* numbers"),
    ],
)
def test_error_message_names_the_cause(load_csv, text, message):
    with pytest.raises(WorkbenchError, match=message):
        load_csv(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["é", "µV", "°C", "Größe", "cœur", "Ångström", "€"])
def test_short_file_is_decoded_without_an_option(name, encoding, tmp_path):
    rows = [["\ufeff" * (encoding == "utf-16-be") + "time", name], [0, 1]]
    recording = wb.load(write_text(tmp_path / "a.csv", rows, encoding=encoding))
    assert recording["channel"].values.tolist() == [name]
    assert ("read as cp1252" in recording.attrs.get("notes", "")) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_non_ascii_name_at_the_end_of_a_large_file_is_decoded(encoding, tmp_path):
    rows = [["time", "channel", "value"], *([step, "a" * 1000, 1] for step in range(5000)), [0, "é", 2]]
    assert wb.load(write_text(tmp_path / "a.csv", rows, encoding=encoding))["channel"].values[-1] == "é"


def test_error_late_in_large_table_reports_its_line(load_csv):
    rows = [f"{index};{index % 7},5" for index in range(300_000)]
    rows[290_000] = "290000;1.000,5"
    signal = load_csv("time;a|" + "|".join(rows))["signal"].values.ravel()
    assert (signal[:2].tolist(), signal[290_000]) == ([0.5, 1.5], 1000.5)
    rows[299_000] = "299000;?"
    with pytest.raises(WorkbenchError, match="line 299002"):
        load_csv("time;a|" + "|".join(rows))
    rows[299_000] = "299000;1;2"
    with pytest.raises(WorkbenchError, match=r"line 299002 .* 3 cells"):
        load_csv("time;a|" + "|".join(rows))


@pytest.mark.parametrize(("rate", "digits"), [(30, 2), (256, 3), (400, 3), (512, 3), (600, 3)])
def test_rounded_times_keep_their_grid(load_csv, rate, digits):
    text = "time,a|" + "|".join(
        f"{index / rate:.{digits}f},{index % 3}" for index in range(900) if index != 40
    )
    assert np.flatnonzero(load_csv(text, rate=rate)["signal"].isnull()).tolist() == [40]


@pytest.mark.parametrize("missing_fraction", [0.05, 0.3, 0.6, 0.8])
def test_random_missing_steps_are_distinguished_from_rounding(missing_fraction):
    rng = np.random.default_rng(0)
    for steps in [60, 100, 300] * 20:
        kept_steps = np.flatnonzero(rng.random(steps) > missing_fraction)
        if (np.diff(kept_steps) == 1).any():
            np.testing.assert_array_equal(compute_grid_indices(kept_steps / 30), kept_steps - kept_steps[0])


def test_times_of_day_unwrap_within_each_channel(load_csv):
    text = "time,channel,v|" + "|".join(f"{hour}:00:00,{name},1" for name in "ab" for hour in range(24))
    assert load_csv(text)["signal"].shape == (1, 24, 2)


@pytest.mark.parametrize(
    ("text", "channels"),
    [
        ("time,T,MS,Index|0,20.5,0.5,1.5|1,20.1,0.7,0.5|2,20.3,0.1,2.5", ["T", "MS", "Index"]),
        ("Zeit,Fz,Cz|ms,mV,V|0,5,1|2,7,0|4,1,8|6,2,3", ["Fz", "Cz"]),
        ('"a" "b"|"5" 1.5 0.5|"6" 0.5 2.5', ["a", "b"]),
        (",47,12|0,0.5,0.1|1,0.2,0.8", ["47", "12"]),
        ("0.5,NaN|0.2,NaN|0.7,NaN", [0, 1]),
    ],
)
def test_every_channel_is_found(load_csv, text, channels):
    assert load_csv(text)["channel"].values.tolist() == channels


def test_explicit_encoding_is_used(tmp_path):
    path = write_text(tmp_path / "a.csv", [["time", "ток"], [0, 1]], encoding="cp1251")
    assert wb.load(path, encoding="cp1251")["channel"].values.tolist() == ["ток"]
    with pytest.raises(WorkbenchError, match="not utf-8 text"):
        wb.load(path, encoding="utf-8")


def test_tracks_and_trials_with_session_times(load_csv):
    recording = load_csv(
        "subject,trial,condition,t,track,x,y|"
        "01,1,left,10.1,10,1,2|01,1,left,10.1,9,3,4|01,1,left,10.2,9,5,6|01,2,right,20.7,9,7,8"
    )
    expected = np.full((2, 2, 2, 2), nan)
    expected[0, 0], expected[0, 1, 0], expected[1, 0, 0] = [[3, 4], [1, 2]], [5, 6], [7, 8]
    np.testing.assert_array_equal(recording["signal"], expected)
    labels = {name: recording[name].values.tolist() for name in recording.coords}
    assert labels == {
        "trial": [1, 2], "subject": ["01", "01"], "condition": ["left", "right"], "onset": [10.1, 20.7],
        "length": [2, 1], "time": [0, 0.1], "channel": ["9", "10"], "feature": ["x", "y"],
    }  # fmt: skip


def test_transposed_table(load_csv):
    with pytest.raises(WorkbenchError, match="dims=channel,time"):
        load_csv("5,1,7|2,9,4")
    assert load_csv("5,1,7|2,9,4", dims="channel,time")["signal"].values.tolist() == [
        [[5, 2], [1, 9], [7, 4]]
    ]
    has_names = load_csv("cell,0.0,0.5,1.0|b,5,1,7|a,2,9,4", dims="channel,time")["signal"]
    assert has_names.sel(channel="b", time=1.0) == 7


def test_columns_can_be_named(load_csv):
    options = {"time_column": "Z", "channel_column": "who", "input_column": "u", "behaviour_column": "x"}
    recording = load_csv("z,who,v,u,x|0,NA,1,8,2|0,DA,2,8,2|1,NA,3,9,4|1,DA,4,9,4", **options)
    assert recording["signal"].sel(channel="NA").values.tolist() == [[1, 3]]
    assert recording["inputs"].values.tolist() == [[[8], [9]]]
    assert recording["behaviour"].values.tolist() == [[[2], [4]]]


def test_spikes_by_trial_and_tetrode(load_csv):
    recording = load_csv("trial,tetrode,unit,time|1,1,1,-0.05|1,2,1,0.15|2,1,1,0.1|2,1,2,0.0", bin_width=0.1)
    assert list(recording["channel"].values) == ["1 1", "1 2", "2 1"]
    assert np.argwhere(recording["signal"].values).tolist() == [[0, 0, 0], [0, 2, 2], [1, 1, 1], [1, 2, 0]]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("cluster_id,ts|3,0.05|4,0.15|4,0.17", {}),
        ("unit,latency_ms|3,50.5|4,150.5|4,170.5", {}),
        ("unit,spikeTimeMs|3,50.5|4,150.5|4,170.5", {}),
        ("a (ms),b (ms)|50.5,150.5|,170.5", {"layout": "spikes"}),
        ("time,unit,n|0,3,1|0,4,0|0.1,3,0|0.1,4,2", {}),
    ],
)
def test_spike_tables_with_varied_column_names(load_csv, text, options):
    assert load_csv(text, bin_width=0.1, **options)["signal"].values.tolist() == [[[1, 0], [0, 2]]]


def test_integer_spike_times_require_rate(load_csv):
    with pytest.raises(WorkbenchError, match="rate=30000"):
        load_csv("unit,time|1,300|2,9000", bin_width=0.1)


def test_large_bin_count_does_not_overflow(load_csv):
    assert load_csv("unit,time|" + "1,0.5|" * 300 + "1,900.5", bin_width=1)["signal"].max() == 300


@pytest.mark.parametrize("is_multi_animal", [False, True])
def test_deeplabcut(is_multi_animal, tmp_path):
    levels = {
        "scorer": ["DLC"],
        "individuals": ["m1"],
        "bodyparts": ["nose", "tail"],
        "coords": ["x", "y", "likelihood"],
    }
    levels = {name: level for name, level in levels.items() if is_multi_animal or name != "individuals"}
    frame = pd.DataFrame(
        RNG.random((5, 6)), columns=pd.MultiIndex.from_product(levels.values(), names=list(levels))
    )
    frame.to_csv(tmp_path / "a.csv")
    for data in (tmp_path / "a.csv", frame):
        recording = wb.load(data, rate=25, min_likelihood=0)
        np.testing.assert_allclose(recording["signal"][0], frame.to_numpy().reshape(5, 2, 3)[..., :2])
        np.testing.assert_allclose(recording["likelihood"][0], frame.to_numpy()[:, 2::3])
        assert recording["channel"].values[1] == ("m1 tail" if is_multi_animal else "tail")
        assert recording["time"][1] == 0.04


def test_exported_text_is_never_a_formula():
    frame = pd.DataFrame({"=a": ["=1+1", " @x", "-b", "plain"], "n": [-1.5, 2, 3, 4]}, ["+i", "j", "k", "l"])
    write_csv(frame, text := io.StringIO())
    assert text.getvalue() == "index,'=a,n\r\n'+i,'=1+1,-1.5\r\nj,' @x,2.0\r\nk,'-b,3.0\r\nl,plain,4.0\r\n"


@pytest.mark.parametrize("rows, channels", [(5, ["a", "b"]), (30, ["a"])])
def test_short_consecutive_column_is_not_a_counter(rows, channels):
    frame = pd.DataFrame(
        {"time": np.arange(rows) / 4, "a": np.cos(np.arange(rows)), "b": 7 + np.arange(rows)}
    )
    assert wb.load(frame)["channel"].values.tolist() == channels


def test_integer_first_row_with_regular_time_is_data(tmp_path):
    values = np.vstack([[512, 498, 530], np.random.default_rng(0).normal(500, 9, (29, 3))])
    np.savetxt(path := tmp_path / "a.csv", np.column_stack([np.arange(30) / 100, values]), "%.9g", ",")
    np.testing.assert_allclose(wb.load(path)["signal"][0], values)

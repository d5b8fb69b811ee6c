"""fMRI layouts, on mocks that follow each project's documentation."""

import json
import pickle
import textwrap

import h5py
import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.io.writers import write_hdf5, write_text
from workbench.core.errors import WorkbenchError
from workbench.core.recording import as_recording
from workbench.io.fmri import algonauts

RNG = np.random.default_rng(0)
ATLAS = "space-MNI152NLin2009cAsym_atlas-Schaefer18_parcel-1000Par7Net"
VOLUMES = {"s01e01a": 12, "s01e01b": 10, "figures01": 11}
BOLD = {name: RNG.normal(size=(rows, 1000)).astype(np.float32) for name, rows in VOLUMES.items()}


def get_scan_path(root, subject, task):
    extra = "_desc-s123456" if task == "friends" else ""
    return root / "fmri" / subject / "func" / f"{subject}_task-{task}_{ATLAS}{extra}_bold.h5"


@pytest.fixture
def challenge(tmp_path):
    write_hdf5(
        get_scan_path(tmp_path, "sub-01", "friends"),
        {"ses-003_task-s01e01a": BOLD["s01e01a"], "ses-001_task-s01e01b": BOLD["s01e01b"]},
    )
    write_hdf5(
        get_scan_path(tmp_path, "sub-01", "movie10"),
        {f"ses-00{n}_task-figures01_run-{n}": n * BOLD["figures01"] for n in (1, 2)},
    )
    write_hdf5(get_scan_path(tmp_path, "sub-02", "friends"), {"ses-009_task-s01e01b": -BOLD["s01e01b"]})
    return tmp_path


def test_algonauts_runs_are_matched_by_task(challenge):
    recording = wb.load(challenge)
    assert recording["segment"].values.tolist() == ["figures01", "figures01", "s01e01a", "s01e01b", "s01e01b"]
    assert recording["episode"].values.tolist() == ["figures"] * 2 + ["s01e01"] * 3
    assert recording["subject"].values.tolist() == ["sub-01"] * 4 + ["sub-02"]
    assert recording["length"].values.tolist() == [11, 11, 12, 10, 10]
    assert " ".join(recording["network"].values[[0, 81, 499, 500, 912]]) == "Vis SomMot Default Vis Default"
    assert recording["time"][2] == 2.98
    np.testing.assert_array_equal(recording["signal"][1, :11], 2 * BOLD["figures01"])
    np.testing.assert_array_equal(recording["signal"][4, :10], -BOLD["s01e01b"])
    assert recording["signal"][4, 10:].isnull().all()
    assert len(json.loads(recording.attrs["manifest"])) == 3
    assert wb.load(challenge, variable="sub-02").sizes["trial"] == 1
    assert wb.load(get_scan_path(challenge, "sub-01", "movie10")).sizes["trial"] == 2


def test_algonauts_is_read_one_trial_at_a_time(challenge, monkeypatch):
    visual, words = RNG.random((14, 3), np.float32), RNG.random((11, 2), np.float32)
    write_hdf5(challenge / "features" / "visual.h5", {"s01e01a/visual": visual})
    write_hdf5(challenge / "features" / "language.h5", {"friends_s01e01a/language_pooler_output": words})
    unpickled = pickle.loads(pickle.dumps(wb.load(challenge)))  # as a Dask cluster would receive it
    np.testing.assert_array_equal(unpickled["inputs"][2, :, 2:], visual[:12])

    reads, read_trial = [], algonauts._read_trial
    monkeypatch.setattr(algonauts, "_read_trial", lambda *block: reads.append(block) or read_trial(*block))
    recording = as_recording(wb.load(challenge, channels="5,2", time_range=(0, 100)))
    assert not reads
    assert recording["signal"].chunks == ((1,) * 5, (12,), (2,))
    assert recording["inputs"].chunks == ((1,) * 5, (12,), (5,))
    np.testing.assert_array_equal(recording["signal"][2], BOLD["s01e01a"][:, [4, 1]])
    np.testing.assert_array_equal(recording["inputs"][2, :, :2], [*words, [np.nan] * 2])
    assert len(reads) == 2
    assert "missing for figures01, s01e01b" in recording.attrs["notes"]


def test_suggested_script_converts_pickled_features(challenge, monkeypatch):
    features = {name: RNG.random((rows + 1, 2), np.float32) for name, rows in VOLUMES.items()}
    (directory := challenge / "pca" / "audio").mkdir(parents=True)
    np.save(directory / "features_train.npy", features)
    with pytest.raises(WorkbenchError, match="pickled") as error:
        wb.load(challenge)
    monkeypatch.chdir(challenge)
    exec(textwrap.dedent(str(error.value).partition("\n")[2]), {"np": np, "h5py": h5py})
    np.testing.assert_array_equal(wb.load(challenge)["inputs"][2], features["s01e01a"][:12])


def test_file_not_yet_downloaded(challenge):
    (link := get_scan_path(challenge, "sub-02", "movie10")).symlink_to(
        challenge / ".git" / "annex" / "absent"
    )
    for path in (challenge, link):
        with pytest.raises(WorkbenchError, match="datalad get"):
            wb.load(path)


PARCELS = ["7Networks_LH_Vis_1", "7Networks_RH_Default_PFC_2", "Thalamus"]
SERIES = RNG.normal(size=(6, 3)).round(3)


def write_xcp_d_run(root, run, values, outliers, atlas="Schaefer"):
    (directory := root / run[:6] / "func").mkdir(parents=True, exist_ok=True)
    path = directory / f"{run}_space-MNI_atlas-{atlas}_stat-mean_timeseries.tsv"
    pd.DataFrame(values, columns=PARCELS).to_csv(path, sep="\t", index=False, na_rep="n/a")
    write_text(directory / f"{run}_outliers.tsv", [["framewise_displacement"], *zip(outliers)])
    write_text(
        directory / f"{run}_space-MNI_atlas-{atlas}_stat-coverage_bold.tsv", [PARCELS, [1, 1, 1]], "\t"
    )
    (directory / f"{run}_space-MNI_desc-denoised_bold.json").write_text('{"RepetitionTime": 0.8}')
    return path


def test_xcp_d_censored_volumes_keep_original_times(tmp_path):
    outliers, incomplete = np.array([0, 1, 0, 0, 1, 0]), SERIES * [1, 1, np.nan]
    deleted = write_xcp_d_run(tmp_path, "sub-01_task-film_run-1", SERIES[outliers == 0], outliers)
    write_xcp_d_run(tmp_path, "sub-02_task-film_run-01", incomplete, outliers)
    write_xcp_d_run(tmp_path, "sub-02_task-film", SERIES, outliers)  # its runs joined together
    recording = wb.load(tmp_path)
    np.testing.assert_array_equal(
        recording["signal"], np.where(outliers[:, None], np.nan, [SERIES, incomplete])
    )
    assert recording["subject"].values.tolist() == ["sub-01", "sub-02"]
    assert recording["segment"].values.tolist() == ["film run 1"] * 2
    assert recording["network"].values.tolist() == ["Vis", "Default", "other"]
    assert (recording["time"][5], recording["time"].attrs["units"]) == (4, "s")
    assert len(json.loads(recording.attrs["manifest"])) == 6
    np.testing.assert_array_equal(wb.load(deleted)["signal"][0], recording["signal"][0])


def test_xcp_d_atlases_and_mismatches(tmp_path):
    write_xcp_d_run(tmp_path, "sub-01_task-rest", SERIES, [0] * 6)
    write_xcp_d_run(tmp_path, "sub-01_task-rest", SERIES[:4], [0] * 6, "Gordon")
    with pytest.raises(WorkbenchError, match=r"Gordon, Schaefer.*variable="):
        wb.load(tmp_path)
    assert "segment" not in wb.load(tmp_path, variable="Schaefer").coords
    with pytest.raises(WorkbenchError, match=r"4 rows, but .* lists 6"):
        wb.load(tmp_path, variable="Gordon")


def test_nilearn_tables_are_aligned_by_header(tmp_path):
    write_text(tmp_path / "anna.csv", [[1, 2, 10], *SERIES])
    write_text(tmp_path / "ben.csv", [[10, 3], *SERIES[:4, :2]])
    recording = wb.load(tmp_path, rate=0.5)
    assert recording["channel"].values.tolist() == ["1", "2", "3", "10"]
    np.testing.assert_array_equal(recording["signal"][1, :4, 2:], SERIES[:4, [1, 0]])
    assert recording["signal"][1, :, :2].isnull().all()
    assert recording["subject"].values.tolist() == ["anna", "ben"]
    assert recording["length"].values.tolist() == [6, 4]
    write_text(tmp_path / "cleo.csv", SERIES)
    with pytest.raises(WorkbenchError, match=r"cleo\.csv has no header"):
        wb.load(tmp_path)


@pytest.mark.parametrize(
    ("template", "is_guessed"),
    [
        ("subject0{}_run{}", False),
        ("Sub{}-Run{}", False),
        ("rest_subj_{}_ses{}", False),
        ("Participant {}/scan{}", False),
        ("S0{}_run{}", False),
        ("mouse{}_run{}", True),
        ("anna{}/s{}", True),
    ],
)
def test_runs_are_grouped_by_subject(tmp_path, template, is_guessed):
    for subject, run in ("11", "12", "21", "22"):
        (path := tmp_path / f"{template.format(subject, run)}.csv").parent.mkdir(exist_ok=True)
        write_text(path, [PARCELS, *SERIES])
    recording = wb.load(tmp_path)
    assert pd.factorize(recording["subject"].values)[0].tolist() == [0, 0, 1, 1]
    assert ("guessed" in recording["subject"].attrs) == is_guessed
    assert ("were guessed" in recording.attrs["notes"]) == is_guessed


def test_directory_keeps_times_and_inputs(tmp_path):
    def write(name, start):
        write_text(
            tmp_path / name, [["time", "a", "u"], *np.column_stack([np.arange(6) + start, SERIES[:, :2]])]
        )

    write("anna.csv", -2)
    write("ben.csv", -2)
    recording = wb.load(tmp_path, input_column="u", time_range=(0, 3))
    np.testing.assert_array_equal(recording["signal"][1, :, 0], SERIES[2:5, 0])
    np.testing.assert_array_equal(recording["inputs"][1, :, 0], SERIES[2:5, 1])
    write("ben.csv", 40)
    assert wb.load(tmp_path)["onset"].values.tolist() == [-2, 40]


def write_censored_run(directory, run, **outliers):
    path = directory / f"{run}_atlas-Test_stat-mean_timeseries.tsv"
    pd.DataFrame(np.sin(np.arange(40)).reshape(20, 2), columns=["a", "b"]).to_csv(path, sep="\t", index=False)
    masks = pd.DataFrame({name: np.isin(range(20), volumes) * 1 for name, volumes in outliers.items()})
    masks.to_csv(directory / f"{run}_outliers.tsv", sep="\t", index=False)
    return path


def find_censored_volumes(recording):
    return np.flatnonzero(recording["signal"].isnull()[0, :, 0]).tolist()


def test_xcpd_denoising_column_takes_precedence(tmp_path):
    path = write_censored_run(
        tmp_path, "sub-01_task-rest", framewise_displacement=[5, 8], denoising=[5, 6, 7, 8]
    )
    assert find_censored_volumes(wb.load(path)) == [5, 6, 7, 8]


@pytest.mark.parametrize("entity", ["rec", "ce", "echo", "hash"])
def test_xcpd_entities_select_their_own_outliers(tmp_path, entity):
    for label, volume in (("1", 3), ("2", 11)):
        path = write_censored_run(
            tmp_path, f"sub-01_task-rest_{entity}-{label}", framewise_displacement=[volume]
        )
    assert find_censored_volumes(wb.load(path)) == [11]
    if entity == "ce":  # another contrast agent is another scan
        assert wb.load(tmp_path).sizes["trial"] == 2
    else:
        assert find_censored_volumes(wb.load(tmp_path, variable="2")) == [11]
        with pytest.raises(WorkbenchError, match="variable="):
            wb.load(tmp_path)


def test_default_headers_are_not_parcel_names(tmp_path):
    values = np.random.default_rng(0).normal(size=(30, 6))
    for name in ("sub-01", "sub-02"):
        pd.DataFrame(values).to_csv(tmp_path / f"{name}.csv", index=False)
    assert wb.load(tmp_path)["signal"].shape == (2, 30, 6)
    pd.DataFrame(values[:, 1:]).to_csv(tmp_path / "sub-02.csv", index=False)
    with pytest.raises(WorkbenchError, match="only numbers its columns"):
        wb.load(tmp_path)


def test_subject_pattern_and_side_files(tmp_path):
    for name in ("site1_AB_day1.txt", "site2_AB_day2.txt", "site1_CD_day1.txt"):
        np.savetxt(tmp_path / name, np.random.default_rng(0).normal(size=(30, 2)))
    for name in ("notes.txt", "scanner problems.txt"):
        (tmp_path / name).write_text("AB moved in run 2.\nThe coil was replaced.\n")
    recording = wb.load(tmp_path, subject_pattern="*_{subject}_day*")
    assert recording["subject"].values.tolist() == ["AB", "CD", "AB"]
    assert "notes.txt, scanner problems.txt" in recording.attrs["notes"]
    for pattern, message in {"{subject}_run*": "does not match", "(.*)_": "must hold"}.items():
        with pytest.raises(WorkbenchError, match=message):
            wb.load(tmp_path, subject_pattern=pattern)

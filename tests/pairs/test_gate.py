import hashlib
import json
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.fft import dct, idct
from scipy.signal import butter, sosfiltfilt

import workbench as wb
from tests.pairs.recordings import make_noise, make_recording, run_debug_study, run_operator_study
from workbench.commands.main import main
from workbench.core.errors import WorkbenchError
from workbench.core.registry import get_study
from workbench.pairs import gate, planted, provenance, scoring, study, training
from workbench.runs.execute import execute_run
from workbench.runs.lifecycle import create_run
from workbench.runs.rerun import verify_source_content

DIGEST = hashlib.sha256(b"features").hexdigest()
DECLARED = {
    "source": "The first clinical encoder",
    "modalities": ["video"],
    "sha256": DIGEST,
    "status": "real",
}


def invoke_evidence(*arguments):
    return CliRunner().invoke(main, ["evidence", *map(str, arguments)])


def set_advantage(result, model, advantage, excess):
    """Return `result` with `model` as the best baseline on masked, and these lower interval bounds."""
    result, index = result.copy(deep=True), {"task": "masked", "model": model}
    result.mse.loc[index], result.difference_low.loc[index] = 0, advantage
    for name in gate.EXCESS_VARIABLES:
        result[name].loc[index] = excess
    return result


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A result from a file that does not say it is simulated, so that the gate can open."""
    directory = tmp_path_factory.mktemp("sources")
    recording = planted(subjects=14, steps=150, parcels=12, rank=1, features=2, segments=3).drop_attrs()
    (directory / "features.npy").write_bytes(b"features")
    recording.attrs["stimulus_provenance"] = json.dumps([DECLARED | {"path": "features.npy"}])
    data = wb.save(recording, directory / "data.nc")
    result = run_debug_study(data, surrogate_count=3, tasks="masked,stimulus", require_real_stimulus=True)
    result = result.drop_vars([name for name in result if "_model_" in name])  # they are slow to save
    return set_advantage(result, "gaussian_conditional", 0.1, 0.1), directory


@pytest.fixture
def run(trained, tmp_path):
    wb.save(trained[0], tmp_path / "result.nc")
    study.export_documents(trained[0], tmp_path)
    return tmp_path


def finalize_gate(run):
    assert invoke_evidence("finalize", run).exit_code == 0
    return json.loads((run / "evidence_gate.json").read_text())


def test_only_finalising_opens_the_gate(run):
    files = {path: path.read_bytes() for path in run.iterdir()}
    assert "Provisional verdict: claim not allowed" in invoke_evidence("show", run).output
    assert "Identity risk" in invoke_evidence("card", run).output
    assert files == {path: path.read_bytes() for path in run.iterdir()}
    assert not json.loads(files[run / "evidence_gate_provisional.json"])["claim_eligible"]
    assert not wb.load(run / "result.nc").claim_eligible and not (run / "evidence_gate.json").exists()
    assert {"no_pair", "pair_operator"} == set(pd.read_csv(run / "ablation.csv").model)
    assert pd.read_csv(run / "calibration.csv").coverage.between(0, 1).all()

    actual = finalize_gate(run)
    assert actual["claim_eligible"] and wb.load(run / "result.nc").claim_eligible
    assert any(
        "On masked, the pair operator beats the no-pair ablation" in claim for claim in actual["claims"]
    )
    card = (run / "model_card.md").read_text(encoding="utf-8")
    for heading in (
        "Split policy",
        "Leakage audit",
        "Stimulus evidence",
        "Identity risk",
        "Calibration",
        "Verdict",
    ):
        assert f"## {heading}" in card
    assert DECLARED["source"] in card


@pytest.mark.parametrize(
    ("advantage", "excess", "reason"),
    [
        (-0.1, 0.1, "does not clearly beat"),
        (0.1, -0.1, "on surrogates"),
        (0.1, np.nan, "no surrogate"),
    ],
)
def test_beating_no_pair_alone_allows_no_claim(trained, advantage, excess, reason):
    result = set_advantage(trained[0], "gaussian_conditional", advantage, excess).sel(task=["masked"])
    actual = gate.evaluate_gate(result, verify_source=verify_source_content)
    passed = {item["name"]: item["passed"] for item in actual["items"]}
    assert passed["Pairs help"] and not passed["Beats the best baseline"]
    assert not actual["claim_eligible"] and not actual["claims"] and reason in actual["reasons"][0]


def test_beating_the_best_baseline_alone_allows_no_claim(trained):
    result = set_advantage(trained[0], "no_pair", -0.1, 0.1).sel(task=["masked"])
    actual = gate.evaluate_gate(result, verify_source=verify_source_content)
    assert [item["name"] for item in actual["items"] if not item["passed"]] == ["Pairs help"]
    assert not actual["claim_eligible"] and not actual["claims"]


@pytest.mark.parametrize("high_pass", ["cosine", "butterworth"])
def test_high_passed_noise_supports_neither_finding(tmp_path, high_pass):
    noise = np.random.default_rng(2 if high_pass == "cosine" else 7).standard_normal((15, 200, 20))
    if high_pass == "cosine":  # 128 s, at a repetition time of 2 s
        signal = idct(dct(noise, axis=1) * (np.arange(200) >= 7)[:, None], axis=1)
    else:  # the operator clearly beats both reference models, so only the surrogates reject the findings
        signal = sosfiltfilt(butter(1, 0.01, "highpass", fs=0.5, output="sos"), noise, axis=1)
    path = wb.save(make_recording(signal), tmp_path / "noise.nc")
    actual = gate.evaluate_gate(
        wb.run("pairs", path, progress=False, rollout_steps=1), verify_source=verify_source_content
    )
    failed = [item["name"] for item in actual["items"] if not item["passed"]]
    assert failed == ["Beats the best baseline", "Pairs help"] and not actual["claim_eligible"]


def test_guessed_subjects_close_the_gate(tmp_path):
    for name, values in zip("abcdef", make_noise().signal.values, strict=True):
        pd.DataFrame(values, columns=list("ABCDEFGH")).to_csv(tmp_path / f"{name}.csv", index=False)
    result = run_operator_study(tmp_path, epochs=0)
    assert "subjects were guessed" in gate.get_gate(result)["reasons"][0]
    assert "subjects were guessed" in result.attrs["conclusion"] and result.valid.all()


@pytest.mark.parametrize(("name", "reason"), [("data.nc", "has changed"), ("features.npy", "does not match")])
def test_a_file_that_changed_after_training_closes_the_gate(trained, run, name, reason):
    path = trained[1] / name
    original = path.read_bytes()
    try:
        path.write_bytes(original + b" ")
        actual = finalize_gate(run)
    finally:
        path.write_bytes(original)
    assert not actual["claim_eligible"] and not actual["claims"]
    assert len(actual["reasons"]) == 1 and reason in actual["reasons"][0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"path": "features.npy"}, None),
        ({"manifest": "hashes.json", "status": "precomputed"}, None),
        ({"uri": "DIRECTORY/features.npy"}, None),
        ({}, "self-attested"),
        ({"uri": "s3:features.npy"}, "not a local"),
        ({"path": "absent.npy"}, "is missing"),
        ({"path": "features.npy", "sha256": "0" * 64}, "does not match"),
        ({"path": "features.npy", "status": "synthetic"}, "synthetic"),
        ({"path": "features.npy", "status": "guessed"}, "not real or precomputed"),
        ({"path": "features.npy", "source": "transcript_hash"}, "transcript hash"),
        ({"path": "features.srt"}, "transcript hash"),
        ({"path": "features.npy", "modalities": []}, "does not declare its modalities"),
        ({"manifest": "hashes.json", "sha256": "0" * 64}, "does not list"),
        ({"manifest": "features.npy"}, "not a readable JSON"),
    ],
)
def test_stimulus_provenance(trained, tmp_path, change, reason):
    for name in ("features.npy", "features.srt"):
        (tmp_path / name).write_bytes(b"features")
    (tmp_path / "hashes.json").write_text(json.dumps({"features.npy": DIGEST}))
    declaration = tmp_path / "provenance.json"
    declaration.write_text(json.dumps(DECLARED | change).replace("DIRECTORY", tmp_path.as_uri()), "utf-8-sig")
    evidence_record = gate.get_evidence(trained[0]) | {
        "stimulus": provenance.load_feature_sets(make_noise(), str(declaration))
    }
    actual = gate.evaluate_gate(
        trained[0].assign_attrs(evidence=json.dumps(evidence_record)), verify_source=verify_source_content
    )
    assert actual["claim_eligible"] == (reason is None)
    assert reason is None or re.search(f"supports no claim.*{reason}", actual["reasons"][0])


def test_data_edited_after_loading_fail_source_verification(tmp_path):
    recording = wb.load(wb.save(make_noise(), tmp_path / "data.nc"))
    assert gate.evaluate_gate(run_operator_study(recording, epochs=0), verify_source=verify_source_content)[
        "items"
    ][0]["passed"]
    recording.signal[:] = make_noise(seed=1).signal.values
    reasons = gate.evaluate_gate(
        run_operator_study(recording, epochs=0), verify_source=verify_source_content
    )["reasons"]
    assert "does not hold the data that were fitted" in reasons[0]


def test_a_stored_copy_of_in_memory_data_is_not_a_source():
    run = create_run(get_study("pairs"), make_noise(), {}, {"preset": "debug", "rollout_steps": 2}, None)
    execute_run(run)
    assert "no manifest" in finalize_gate(run.directory)["reasons"][0]


def test_a_test_error_that_is_not_finite_quarantines_the_task(monkeypatch):
    def overflowing(*arguments, score=scoring.compute_test_statistics):
        actual = score(*arguments)
        return actual._replace(squares=actual.squares * np.nan) if actual.calibration else actual

    monkeypatch.setattr(scoring, "compute_test_statistics", overflowing)
    result = run_operator_study(make_noise(), epochs=0)
    assert result.quarantined.all()
    assert "the test error was not finite" in " ".join(gate.get_gate(result)["reasons"])


def test_unverified_features_can_be_refused():
    with pytest.raises(WorkbenchError, match="no declared provenance"):
        run_operator_study(planted(features=1, parcels=12), require_real_stimulus=True)


def test_every_reason_is_listed():
    leaky = make_noise(split=["train"] * 4 + ["validation", "test"], subject="abcdea").assign_attrs(
        simulated=1
    )
    result = run_operator_study(leaky)
    reasons = " ".join(gate.evaluate_gate(result, verify_source=verify_source_content)["reasons"])
    assert not result.valid.any()
    assert all(part in reasons for part in ("simulated", "subject a in both", "No task is valid"))


def test_the_gate_reports_missing_scores_and_cautions():
    result = run_debug_study(make_noise())
    result.mse.loc[{"model": "ar_var"}] = np.nan
    result.coverage[:] = 0.8
    result.rollout_mse.loc["brainvista_style_approx"] = 0
    actual = gate.evaluate_gate(result, verify_source=verify_source_content)
    assert {"forecast has no finite score for ar_var."} < set(actual["reasons"])
    assert "no manifest" in actual["reasons"][0]
    for caution in ("ablation matches the model throughout", "wins on rollout", "miscalibrated"):
        assert caution in " ".join(actual["cautions"])


def test_one_nonfinite_step_is_skipped(monkeypatch):
    factors, compute_total_loss = iter([1, np.nan]), training.compute_total_loss
    monkeypatch.setattr(
        training, "compute_total_loss", lambda *parts: compute_total_loss(*parts) * next(factors, 1)
    )
    result = run_debug_study(make_noise(steps=400))
    assert result.skipped_steps.sum() == 1 and not result.quarantined.any()


def test_divergence_quarantines_the_task_and_rolls_back(tmp_path):
    result = run_debug_study(make_noise(), learning_rate=1e30, epochs=3)
    one = result.sel(task="forecast")
    assert one.quarantined and np.isnan(one.mse.sel(model="pair_operator"))
    untrained = run_debug_study(make_noise(), epochs=0).mse.sel(model="pair_operator").item()
    assert one.rollback_mse.sel(model="pair_operator") == pytest.approx(untrained, 1e-4)
    assert np.isnan(result.mean_mse).all() and result.mean_mse.attrs["left_out"] == "forecast"
    assert any(
        "forecast is quarantined" in reason
        for reason in gate.evaluate_gate(result, verify_source=verify_source_content)["reasons"]
    )
    study.export_documents(result, tmp_path)
    report = (tmp_path / "diagnostic_report_provisional.md").read_text(encoding="utf-8")
    assert "Task forecast: quarantined" in report and "Rolled back to epoch 0" in report
    assert wb.view(result)


def test_command_errors_name_the_cause(tmp_path):
    assert "there is no run" in invoke_evidence("finalize", "nothing").output
    assert "has no result.nc" in invoke_evidence("finalize", tmp_path).output
    wb.save(make_noise(), tmp_path / "result.nc")
    assert "not a result of the pairs study" in invoke_evidence("finalize", tmp_path).output

from helpers import read_json, run_cli

from dci_lightning.benchmark import scoring


def test_scoring_is_measured_alone(monkeypatch):
    monkeypatch.setattr(scoring, "PREDICTION_COUNT", 500)
    assert "scoring seconds" in run_cli("bench", "--only=scoring", "--out=bench.json")
    results = read_json("bench.json")
    assert (results["scoring_clusters"], results["scoring_groups"]) == (500, 43) and "training_speedup" not in results

import json

from keras_cycle import registry
from keras_cycle.runs import demo


def test_the_demo_prints_each_verdict_and_report_beside_the_exact_posterior(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_CASE_COUNT", 100)
    rows = {row.split()[0]: row for row in demo.run_demo(tmp_path, minutes=0.01).splitlines()}
    for recipe in ("two-cycle", registry.DEFAULT_RECIPE):
        verdict = json.loads((tmp_path / recipe / "audit.json").read_text())["verdict"]
        assert rows[recipe].split()[1] == verdict
        assert rows[recipe].endswith(str(tmp_path / recipe / "report.html"))
    assert "exact" in rows

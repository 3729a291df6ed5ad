"""docs/performance.md shows what the rows in bench/results give. Nothing here is timed."""

import importlib

import pytest


@pytest.fixture
def page(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    return importlib.import_module("bench.page")


def row(suite, workload, us, device="cpu", setting=None, **more):
    setting = {"processor": "A processor", "instruction_set": "AVX2"} | (setting or {})
    run = {"device": device, "setting": setting, "libraries": {}}
    return {"suite": suite, "workload": workload, "us": us, **more, **run}


def filled(page, rows):
    return page.fill(page.PAGE.read_text(encoding="utf-8"), rows)


def test_the_tables_are_those_of_the_committed_rows(page):
    text = page.PAGE.read_text(encoding="utf-8")
    assert text == page.fill(text, page.committed_rows()), "run `python -m bench.report --page`"
    text = page.README.read_text(encoding="utf-8")
    assert text == page.fill_readme(text, page.committed_rows())


def test_a_ratio_is_the_others_over_ours(page):
    us = {"torchops": 10, "floor": 8, "eager": 30, "oneDNN": 5}
    rows = [row("main", "relu", us, saved_bytes={"torchops": 1, "eager": 32})]
    assert "| relu | 10.0 µs | 0.80 | 3.00 | oneDNN 0.50 | 32.00 |" in filled(page, rows)


def test_a_model_is_compared_with_eager_and_its_misses_are_named(page):
    figures = {
        "busy_us": {"eager": 60, "torchops": 50, "compile": 30},
        "peak_bytes": {"eager": 10, "torchops": 5},
        "first_step_us": {"torchops": 9e6, "warm": 1e6},
    }
    us = {"eager": 60, "torchops": 80, "compile": 40}
    text = filled(page, [row("steps", "DiT", us, "cuda", sizes="tiny", **figures)])
    assert "| DiT | tiny | 60.0 µs | 60.0 µs | 1.20 | 2.00 | 0.75 | 1.50 |" in text
    assert "| DiT | 0.50 | 9.0 s | 1.0 s |" in text
    assert "| GPU time, each model's own target | **missed**: DiT 1.200 |" in text
    assert "| Peak memory, each model's own target | met |" in text
    assert "| First step within 8 s | **missed**: DiT 9.000 |" in text
    assert "| GPU time, geometric mean at least 1.52 | not measured |" in text


def test_a_summary_names_the_worst_loss_to_each_peer(page):
    times = {"ahead": (30, 30), "behind eager": (5, 20), "behind compile": (20, 5)}
    rows = [
        row("lone", name, {"torchops": 10, "eager": eager, "compile": compiled})
        for name, (eager, compiled) in times.items()
    ]
    text = filled(page, rows)
    assert "| `lone`, median of 3 |  | 2.00 | 2.00 |" in text
    assert "| ↳ behind eager | 10.0 µs | 0.50 | 2.00 |" in text
    assert "| ↳ behind compile | 10.0 µs | 2.00 | 0.50 |" in text
    assert "↳ ahead" not in text


@pytest.mark.parametrize(
    ("ours", "verdict"), [(105, "0.952, met"), (106, "0.943, **missed** in 1")]
)
def test_targets_are_judged_in_the_usual_setting(page, ours, verdict):
    portable = {"instruction_set": "portable code"}
    rows = [
        row("lone", "tanh", {"torchops": 1000, "eager": 100}, setting=portable),
        row("lone", "tanh", {"torchops": ours, "eager": 100}),
        row("lone", "relu", {"torchops": 50, "eager": 100}),
    ]
    text = filled(page, rows)
    assert f"| Each lone activation | eager | 0.952 |  | {verdict}" in text
    assert "| *portable code:* `lone`: tanh | 1000.0 µs | 0.10 |" in text


def test_no_rows_give_no_figures(page):
    text = filled(page, [])
    assert text.count("No results are recorded.") == 3
    assert ", met" not in text


def test_a_lost_marker_is_an_error(page):
    text = page.PAGE.read_text(encoding="utf-8").replace("<!-- generated: cpu -->", "")
    with pytest.raises(ValueError, match="must mark each of these blocks once"):
        page.fill(text, [])

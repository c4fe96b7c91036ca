import fcntl
import json
import subprocess
import sys

import pytest

from conversation.bench.gpu import __main__ as report

# What a bare GPU machine lacks.
BARE = "import sys; sys.modules.update(dict.fromkeys(['pydantic', 'Stemmer', 'tomli_w', 'llguidance']))"
HANGING = """
import fcntl, os, sys, time
with open(sys.argv[1], "w") as file:
    fcntl.flock(file, fcntl.LOCK_EX)
    print(end="locked", file=file, flush=True)
    os.fork()
    time.sleep(20)
    open(sys.argv[1] + ".survived", "w")
"""


@pytest.mark.compiles
def test_the_report_runs_on_toy_shapes_on_a_bare_machine(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text(BARE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    subprocess.run([sys.executable, "-m", report.__package__, "--toy", "--out", tmp_path], check=True)
    steps, benchmark, sweep = (
        json.loads((tmp_path / f"{name}.json").read_bytes())["figures"]
        for name in ("steps", "benchmark", "sweep")
    )
    verdicts = [json.loads(line) for line in (tmp_path / "tests.jsonl").read_text().splitlines()]
    assert sorted(each["outcome"] for each in verdicts) == ["began", "began", "passed", "passed"]
    assert len({each["test"] for each in verdicts}) == 2
    timed = {(each["kernels"], each["step"], each["rows"]) for each in steps if each.get("ms", 0) > 0}
    kinds = [(step, rows) for step in ("greedy", "sampled", "mixed") for rows in (1, 2)]
    assert timed >= {(kernels, *kind) for kernels in ("auto", "torch") for kind in kinds}
    assert len({each["runner"] for each in benchmark if each["measure"] == "1 row, tok/s"}) == 4
    assert [len(each["tried"]) for each in sweep] == [1] * 10


def test_a_stage_that_hangs_is_stopped_with_what_it_started(tmp_path, monkeypatch, capsys):
    (tmp_path / "stages").mkdir()
    (tmp_path / "stages/steps.py").write_text(HANGING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(report, "__package__", "stages")
    monkeypatch.setitem(report.STAGES, "steps", 2)
    assert not report.run_stage("steps", tmp_path, toy=True)
    assert "steps was stopped" in capsys.readouterr().out
    with (tmp_path / "steps.json").open() as held:
        assert held.read() == "locked"
        fcntl.flock(held, fcntl.LOCK_EX)  # the child would hold it until its end
    assert not (tmp_path / "steps.json.survived").exists()

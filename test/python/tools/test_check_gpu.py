"""tools/check-gpu: it goes on past any failure, and its report claims no more than was measured."""

import json
import os
import re
import sys
import textwrap
import time
import zipfile

import pytest

from benchmarks.others import USUAL_WORKLOADS
from gpu_check import cli, figures, parity, stages
from gpu_check.host import ROOT, Host
from gpu_check.report import Report, Result
from support import classify, make_batch, mlp, sgd_step

NAMES = ["setup", *cli.STAGES]


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/python:{ROOT}/tools")
    return Host(tmp_path, tmp_path, simulator=None)


def later():
    return time.monotonic() + 600


def saved(host):
    return json.loads((host.out / "report.json").read_text())


def script(code):
    def stage(host, deadline):
        return Result.of("", host.run("script", [sys.executable, "-c", code], deadline).explain("the script"))

    return stage


def passing(host, deadline):
    return Result("passed")


def test_later_stages_run_after_a_crash_a_bug_and_a_hang(host):
    def last(host, deadline):
        return Result("passed", data={"seen": saved(host)["stages"]})

    def hang(host, deadline):
        return script("import time; time.sleep(600)")(host, time.monotonic() + 2)

    chosen = {"setup": passing, "tests": script("import os; os.abort()"), "sanitizer": lambda *_: 1 / 0}
    report = Report(host.out, NAMES, simulated=False)
    cli.run_stages(host, report, chosen | {"profile": hang, "bench-gpt": last}, 600)
    seen = report.stages["bench-gpt"].data["seen"]
    assert [seen[name]["status"] for name in NAMES[:5]] == ["passed", "failed", "failed", "failed", "unfinished"]
    assert report.has_failed(NAMES)
    text = (host.out / "report.md").read_text()
    assert "tests: the script was ended by a signal: Aborted" in text
    assert "ZeroDivisionError" in text
    assert "profile: the script ran out of time" in text


def test_a_subset_gets_all_the_time_and_nothing_follows_a_failed_set_up(host):
    def timed(host, deadline):
        return Result("passed", data={"given": deadline - time.monotonic()})

    report = Report(host.out, NAMES, simulated=False)
    cli.run_stages(host, report, {"setup": passing, "tests": timed}, 10_000)
    assert [result.status for result in report.stages.values()] == ["passed", "passed", *["not run"] * 13]
    assert 9_000 < report.stages["tests"].data["given"] <= 10_000
    assert not report.has_failed(NAMES)

    report = Report(host.out, NAMES, simulated=False)
    cli.run_stages(host, report, {"setup": script("raise SystemExit('no card')"), "tests": timed}, 10_000)
    assert report.stages["tests"].status == "not run"
    assert "no card" in report.problems(details=1)


def test_an_ampc_that_is_not_the_wheels_is_refused(host):
    wheel = host.scratch / "empty.whl"
    zipfile.ZipFile(wheel, "w").close()
    host.simulator = host.scratch
    (problem,) = stages.set_up(host, later(), wheel).problems
    assert f"imported from {ROOT / 'python/ampc'}, and not from the wheel" in problem


def test_a_process_leaves_no_child_behind(host):
    reader, writer = os.pipe()
    # The shell's child holds the pipe open for as long as it lives.
    host.run("script", ["sh", "-c", f"exec 9>/proc/{os.getpid()}/fd/{writer}; sleep 600 &"], later())
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert pipe.read() == ""


def test_each_test_has_an_outcome_whatever_the_others_do(host):
    tests = host.scratch / "suite"
    tests.mkdir()
    (tests / "test_broken.py").write_text("import no_such_module")
    source = """
        import ctypes, pytest
        pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])
        def test_fails(device): assert device == "something else"
        def test_crashes(device): ctypes.string_at(0)
        def test_skips(device): pytest.skip()
        def test_passes(device): pass
        def test_unwanted(device): assert False
    """
    (tests / "test_some.py").write_text(textwrap.dedent(source))
    result = parity.run_tests(host, later(), "not unwanted", tests)
    assert {name.partition("::")[2]: test["outcome"] for name, test in result.data.items()} == {
        "test_fails[cuda]": "failed",
        "test_crashes[cuda]": "did not finish",
        "test_skips[cuda]": "skipped",
        "test_passes[cuda]": "passed",
    }
    assert result.status == "failed"
    for problem, evidence in zip(result.problems, ["no_such_module", "something else", "in test_crashes"], strict=True):
        assert evidence in problem


def test_the_benchmark_keeps_the_contenders_that_work(host, monkeypatch):
    worker = """
        import json, os, sys
        name = sys.argv[1]
        for count, request in enumerate(sys.stdin):
            if name == "dies" or name == "dies-later" and count == 14:
                os._exit(1)
            loss = {"diverges": float("nan"), "differs": 9.0}.get(name, 10.0)
            print(json.dumps({"loss": loss, "seconds": int(request) * len(name) / 1000}), flush=True)
    """
    python = host.python
    fake = [sys.executable, "-c", textwrap.dedent(worker)]
    monkeypatch.setattr(host, "python", lambda module, **_: fake if "worker" in module else python(module))
    result = stages.bench(host, later(), "gpt", ["dies", "dies-later", "diverges", "differs"])
    assert {one["contender"]: one["rounds_ms"] for one in result.data["timings"]} == {
        "ampc": pytest.approx([4] * 5),
        "differs": pytest.approx([7] * 5),
    }
    assert re.match(r"dies failed.*diverges reached a loss of nan.*dies-later failed", result.problems[0])
    assert "disagree on the first loss" in result.problems[1]


@pytest.mark.parametrize(
    ("output", "status", "expected"),
    [
        ("ERROR SUMMARY: 0 errors", 0, "passed"),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, "passed"),
        ("RACECHECK SUMMARY: 10 hazards displayed (0 errors, 10 warnings)", 0, "failed"),
        ("ERROR SUMMARY: 3 errors", 9, "failed"),
        ("ERROR SUMMARY: 0 errors", 1, "failed"),
        ("", 0, "failed"),
        ("Error: Device not supported.", 1, "not run"),
        (None, None, "not run"),
    ],
)
def test_only_a_clean_sanitizer_run_passes(output, status, expected, host, monkeypatch):
    monkeypatch.setenv("PATH", str(host.scratch))
    monkeypatch.setenv("CUDA_HOME", str(host.scratch))
    if output is not None:
        tool = host.scratch / "compute-sanitizer"
        tool.write_text(f"#!/bin/sh\necho '{output}'; echo '{{\"trained\": 1}}' >$2.json; exit {status}\n")
        tool.chmod(0o755)
    assert stages.sanitize(host, later()).status == expected


def test_the_sanitizers_filter_matches_every_kernel(card):
    modules = []
    card.edit_ptx(lambda text: modules.append(text) or text)
    sgd_step(classify, mlp("cpu"))(*make_batch("cpu"))
    names = re.findall(r"\.entry (\w+)", "".join(modules))
    assert names
    assert all(re.search(stages.OUR_KERNELS, name) for name in names)


def bench_of(medians):
    common = {"first_step_seconds": 1, "first_loss": 10}
    return {
        "timings": [{"contender": name, "median_ms": ms, "rounds_ms": [ms], **common} for name, ms in medians.items()]
    }


@pytest.mark.parametrize(
    ("medians", "passed", "met"),
    [
        ({"ampc": 40, "autocast": 90, "compile": 50, "compile-graphs": 47}, True, True),
        ({"ampc": 40, "autocast": 90, "compile": 45, "compile-graphs": 47}, True, False),
        ({"ampc": 40, "autocast": 90, "compile": 50, "compile-graphs": 47}, False, None),
        ({"ampc": 40, "autocast": 90}, True, None),
        ({"ampc": 40, "autocast": 41}, False, False),
        ({"autocast": 90}, False, None),
    ],
)
def test_the_speed_target_is_met_only_against_every_peer(medians, passed, met):
    assert figures.speed_target("gpt", figures.Speedup.of(bench_of(medians), passed)).met is met


@pytest.mark.parametrize(
    ("ratios", "figure", "met"),
    [([1, 4], "2.000, over 2 of 2", True), ([0.5, 2], "1.000, over 2 of 2", False), ([2, 0], "over 1 of 2", None)],
)
def test_the_mean_is_judged_only_over_every_workload(ratios, figure, met):
    target = figures.mean_speed_target([figures.Speedup(x, "compile", [], True) if x else None for x in ratios])
    assert figure in target.figure
    assert target.met is met


@pytest.mark.parametrize(
    ("stage", "medians", "met"),
    [
        ("fp8-bf16", {"ampc-fp8": 40, "ampc": 50}, True),
        ("fp8-bf16", {"ampc-fp8": 40, "ampc": 45}, False),
        ("fp8-torchao", {"ampc-fp8": 40, "torchao-fp8": 45}, True),
        ("fp8-torchao", {"ampc-fp8": 40}, None),
    ],
)
def test_fp8_is_judged_against_each_of_its_rivals(stage, medians, met):
    assert figures.fp8_target(stage, bench_of(medians), passed=True).met is met


def test_each_usual_workload_has_a_stage_that_fits_in_ten_minutes(tmp_path):
    def parsed(*only):
        return cli.parse(["--wheel", __file__, "--out", str(tmp_path), "--only", *only])

    assert sorted(parsed("bench").only) == sorted(f"bench-{name}" for name in USUAL_WORKLOADS)
    assert all(500 < parsed(stage).seconds < 600 for stage in cli.STAGES)


def test_stages_that_run_one_at_a_time_make_one_report(tmp_path, monkeypatch, capsys):
    def bench(host, deadline, workload, peers):
        (host.out / f"bench-{workload}.log").touch()
        return Result.of("", ["it broke"] if workload == "bert" else [], bench_of({"ampc": 40, "compile": 50}))

    def run(*arguments, wheel=__file__):
        return cli.main(["--wheel", wheel, "--out", str(tmp_path), *arguments])

    def statuses():
        found = json.loads((tmp_path / "report.json").read_text())["stages"]
        return [(found[name]["status"], (tmp_path / f"{name}.log").exists()) for name in ("bench-bert", "bench-gpt2")]

    monkeypatch.setattr(stages, "set_up", lambda *_, **__: Result("passed"))
    monkeypatch.setattr(stages, "bench", bench)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.resource, "setrlimit", lambda *_: None)
    assert run("--resume", "--only", "bench-bert") == 1
    assert run("--resume", "--only", "bench-gpt2") == 0
    assert "1.250, over 2 of 9 workloads" in (tmp_path / "report.md").read_text()
    with pytest.raises(SystemExit):
        run("--resume", "--only", "bench-gpt2", wheel=cli.__file__)
    assert "cannot resume the report" in capsys.readouterr().err
    assert statuses() == [("failed", True), ("passed", True)]
    assert run("--only", "bench-gpt2") == 0
    assert statuses() == [("not run", False), ("passed", True)]


def measured_report(folder, simulated):
    def command(kind, name, size, flops, seconds):
        return {"kind": kind, "name": name, "source": "/a/b.py:7", "bytes": size, "flops": flops, "seconds": seconds}

    commands = [command("kernel", "fast", 180e6, 0, 100e-6)] * 2 + [
        command("kernel", "slow", 500e6, 0, 500e-6),
        command("kernel", "small", 8, 0, 0),
        command("matmul", "amp.linear", 500e6, 90e9, 300e-6),
    ]
    limits = {"copy_bytes_per_second": 2e12, "matmul_flops_per_second": 600e12}
    report = Report(folder, NAMES, simulated)
    report.record("profile", Result("passed", data={**limits, "commands": commands}))
    report.record("bench-gpt", Result("passed", data=bench_of({"ampc": 40, **dict.fromkeys(figures.PEERS, 50)})))
    return (folder / "report.md").read_text()


def test_the_report_holds_each_rate_against_the_measured_limit(tmp_path):
    text = measured_report(tmp_path, simulated=False)
    assert "| `fast` | 2 | 100.0 | 20.0% | 180.000 | 1800 | 90% | b.py:7 |" in text
    assert "| `amp.linear` | 1 | 300.0 | 30.0% | 90.000 | 300.0 | 50% | b.py:7 |" in text
    assert "| 1 of 2 do; the slowest reaches 50.0% | **missed** |" in text
    assert "| 1.250 times as fast as autocast | met |" in text
    assert "Attention did not go to cuDNN" in text
    assert "epilogue" not in text


def test_a_simulated_report_says_so_first_and_gives_no_verdict(host):
    text = measured_report(host.out, simulated=True)
    assert text.splitlines()[2].startswith("**Nothing in this report comes from a GPU.**")
    assert not re.search(r"\| met|missed|times as fast", text)
    assert (saved(host)["simulated"], saved(host)["targets"]) == (True, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--wheel", "none.whl"], "must name a file"),
        (["--simulator", "."], "has no libcuda.so.1"),
        (["--seconds", "0"], "at least 1"),
        (["--only", "all"], "invalid choice"),
        (["--out", __file__], "cannot write the report"),
    ],
)
def test_bad_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cli.parse(["--wheel", __file__, *arguments])
    assert message in capsys.readouterr().err

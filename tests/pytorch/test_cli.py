import json
import subprocess
import sys

import pytest

from transformer_engine.cli import main
from transformer_engine.pytorch.backends import native


def test_info_as_json():
    command = [sys.executable, "-m", "transformer_engine", "info", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["versions"]["transformer_engine"].startswith("2.11.0+open.")
    assert report["devices"][0]["paths"]["NVFP4"]["default"]["path"] == "decoded"


def test_info_explains_the_paths(emulate, capsys):
    emulate(120)
    assert main(["info"]) == 0
    assert "the card has block-scaled tensor cores" in capsys.readouterr().out
    emulate(120, version=120803)
    assert main(["info"]) == 0
    assert "but found 12.8.3" in capsys.readouterr().out


def test_selftest_passes(any_target, capsys):
    assert main(["selftest", "--device", str(any_target)]) == 0, capsys.readouterr().out
    assert " 0 failed" in capsys.readouterr().out


def test_selftest_fails_on_a_mismatch(monkeypatch, capsys):
    honest = native.gemm

    def slightly_wrong(a, b, out, *rest):
        honest(a, b, out, *rest)
        out *= 1.01

    monkeypatch.setattr(native, "gemm", slightly_wrong)
    assert main(["selftest", "--device", "cpu"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_bench_prints_a_row_per_recipe(device, capsys):
    assert main(["bench", "--device", str(device), "--shape", "32", "64", "48"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("nn.Linear", "MXFP8", "NVFP4"))


@pytest.mark.parametrize("arguments", [["--shape", "0", "1", "1"], ["--device", "gpu"]])
def test_a_bad_flag_is_named(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]

import pytest

from tests.cpp import fuzz


@pytest.mark.skipif(not fuzz.has_clang(), reason="libFuzzer comes with clang")
def test_a_short_seeded_run_finds_nothing(tmp_path, capfd):
    assert fuzz.run(tmp_path, ["-seed=1", "-runs=5000"]) == 0
    assert "Done 5000 runs" in capfd.readouterr().err

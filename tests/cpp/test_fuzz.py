import pytest

from tests.cpp import fuzz


@pytest.mark.skipif(not fuzz.has_clang(), reason="libFuzzer comes with clang")
def test_a_short_seeded_run_finds_nothing(tmp_path, capfd):
    assert fuzz.run(tmp_path, ["-seed=1", "-runs=20000"]) == 0
    assert "Done 20000 runs" in capfd.readouterr().err

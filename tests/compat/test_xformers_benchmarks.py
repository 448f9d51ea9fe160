import pytest

from thinops.compat.adapters.xformers_benchmarks import pretty_plot, pretty_print

RESULTS = {"M=1": {"ours": "0.50", "torch": "1.00"}, "M=2": {"torch": 3}}


def test_table(capsys):
    pretty_print(RESULTS, title="Title", units="ms")
    title, *lines, blank = capsys.readouterr().out.splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert (title, blank) == ("Title", "")
    assert cells == [
        ["Units: ms", "M=1", "M=2"],
        ["-" * 45, "-" * 20, "-" * 20],
        ["ours", "0.50", ""],
        ["torch", "1.00", "3"],
    ]


def test_chart_is_named_after_its_title(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    pretty_plot(RESULTS, title="FW+BW a/b-c size:128", units="ms", dash_key="torch")
    assert (tmp_path / "FW+BW_a_b_c_size128.png").read_bytes().startswith(b"\x89PNG")

from pathlib import Path

import numpy as np
import pytest

import rollwright as rw
from rollwright.cli.main import main


def read(text, *arguments, encoding="utf-8", **options):
    Path("track.csv").write_bytes(text.encode(encoding))
    return rw.skills.read_track("track.csv", *arguments, **options)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3,40.25",
        "\ufeffx,y\r\n1.5, -2\r\n\r\n3, 40.25\r\n,\r\n",
        "Ball, first trial\n\nx;y;\n1,5;-2;\n3;40,25;\n",
        "sep=;\r1,5;\u22122\r3;4,025E+01\r",
        "# metres\ntime\tx\ty\n0\t1.5\t-2\n1\t3\t40.25\n",
        "  1.5   -2\n  3   40.25\n",
        "1,5 -2\n3 40,25\n",
        '"x","y"\n"1,5","-2"\n"3","40,25"\n',
        "x,y,note\n1.5,-2,fine\n3,40.25,",
        ",x,y\n0,1.5,-2\n1,3,40.25\n",
        "Run,2\nx,y\n1.5,-2\n3,40.25\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_track_reads_the_same_however_it_was_saved(text, encoding):
    text = text.removeprefix("\ufeff") if encoding == "utf-16" else text
    assert read(text, encoding=encoding).points.tolist() == [[1.5, -2], [3, 40.25]]


def test_whole_numbers_with_commas_are_told_from_decimals_or_asked_about():
    assert read("x,y\n1,5\n2,25").points.shape == (2, 2)
    assert read("x\n1,5\n2,25").points.tolist() == [[1.5], [2.25]]
    with pytest.warns(UserWarning, match="line 1: 1,5 is read as two columns"):
        assert read("1,5\n2,25").points.shape == (2, 2)
    assert read("1,5\n2,05", decimal=",").points.tolist() == [[1.5], [2.05]]
    assert read("name,x,y\nball,1,2\nball,3,4", ["y", 2]).points.tolist() == [[2, 1], [4, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "is empty"),
        ("x,y\n", "line 1: the file ends without"),
        ("x,y\n1.0,2\n\n3\n4,5", "line 4: it has 1 columns, but line 2 has 2"),
        ("x,y\n1.0,2x\n3,4", "line 2: '2x' is not a number"),
        ("1.0,2\n3,\n4,5", "line 2: a cell is empty"),
        ("x,y\n#DIV/0!,2\n3.0,4", "line 2: '#DIV/0!' is not a number"),
        ("x,y\n1.0,\n3,", "line 2: a cell is empty"),
        ("1.0,2\nnan,3", "line 2: nan is not a finite"),
        ("1,5;2\n3.5;4", "line 2: 3.5 has '.'"),
        ("1,5\n2,05", "line 2: .* could be two"),
        ("999;5\n1,234;6", "line 2: the comma in 1,234 may mark decimals or thousands"),
        ('1.0,"2\n3,4', "line 1"),
    ],
)
def test_a_broken_or_ambiguous_file_is_refused_by_line(text, message):
    with pytest.raises(rw.RollwrightError, match=message):
        read(text)


def test_the_command_prints_writes_and_plots(capsys):
    track = np.cumsum(np.repeat([[0, 0], [1, 2], [-0.5, 0]], [1, 200, 99], 0), 0)
    np.savetxt("track.csv", track, delimiter=";", header="Ball\nrow;$column", comments="")
    main(["segment", "track.csv"])
    printed = capsys.readouterr().out
    assert printed == "start,stop,model,parameters\n0,200,constant,1 2\n200,299,constant,-0.5 0\n"
    main(["segment", "track.csv", "--out", "segments.csv", "--plot", "track.png"])
    assert Path("segments.csv").read_text() == printed
    assert Path("track.png").stat().st_size > 1000
    with pytest.raises(SystemExit, match="2"):
        main(["segment", "track.csv", "--out", "track.csv"])

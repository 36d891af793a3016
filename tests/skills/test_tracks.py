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
        "time,x,y\ns,cm,cm\n0,1.5,-2\n1,3,40.25\n",
        "Time (s);a;b\n[s];[µm];[µm]\n0;1,5;-2\n0,5;3;40,25\n",
        "frame,a,b\ncount,furlong,furlong\n0,1.5,-2\n1,3,40.25\n",
        "Ball,,\nframe_number,a,b\n0,1.5,-2\n1,3,40.25\n",
        "x,y,time\n1.5,-2,0\n3,40.25,1\n",
        "x,t,frame,y\n1.5,0.1,7,-2\n3,0.2,8,40.25\n",
        "x,y,\n1.5,-2,0\n3,40.25,1\n",
        "x,,notes,y\n1.5,,,-2\n3,,,40.25\n",
        "t,a,b\n0,1.5,-2,\n1,3,40.25,\n",
        'x,y,note\n1.5,-2,"a\nb"\n3,40.25\n',
        "x,y,note\n1.5,-2,a;b\n3,40.25,c|d\n",
        '"x" "y"\n"1" 1.5 -2\n"2" 3 40.25\n',
        "# t x y\n0 1.5 -2\n1 3 40.25\n",
        "# time series\n1.5 -2\n3 40.25\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_track_reads_the_same_however_it_was_saved(text, encoding):
    text = text.removeprefix("\ufeff") if encoding == "utf-16" else text
    assert read(text, encoding=encoding).points.tolist() == [[1.5, -2], [3, 40.25]]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Größe °", "cp1252"), ("Raë Rîrö", "utf-8"), ("₂²", "utf-8"), ("время", "utf-16")],
)
def test_names_keep_their_letters(name, encoding):
    assert read(f"t,{name},y\n0,1.5,2\n", encoding=encoding).names == [name, "y"]


def test_a_title_in_any_code_page_does_no_harm():
    assert read("軌跡、表\nx,y\n1.5,2\n", encoding="cp932").points.tolist() == [[1.5, 2]]


@pytest.mark.parametrize(
    "text",
    [
        '"1,200.5",2\n3,"6,000"',
        "1.200,5;2\n3;6.000",
        "1\xa0200,5;2\n3;6\u202f000",
        "1'200.5;2\n3;6000",
    ],
)
def test_grouped_thousands_are_read_where_they_can_mean_nothing_else(text):
    assert read(text).points.tolist() == [[1200.5, 2], [3, 6000]]


def test_a_later_t_that_does_not_rise_is_a_coordinate():
    assert read("r,t\n1.5,3\n2,1\n").names == ["r", "t"]


def test_the_command_says_which_columns_it_used(capsys):
    rows = "".join(f"{step},,{2 * step},{step}\n" for step in range(9))
    for top, used in (("x,z,y,time\ncm,cm,cm,s\n", "x, y"), ("", "1, 3, 4")):
        Path("track.csv").write_text(top + rows)
        main(["segment", "track.csv"])
        assert capsys.readouterr().err == f"Read 9 rows of track.csv. Columns used: {used}\n"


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
        ("x,y\n1.0,2\n\n3\n4,5", "line 4: it has 1 cells, for 2 columns"),
        ("x,y\n1.0,2x\n3,4", "line 2: '2x' is not a number"),
        ("1.0,2\n3,\n4,5", "line 2: a cell is empty"),
        ("x,y\n#DIV/0!,2\n3.0,4", "line 2: '#DIV/0!' is not a number"),
        ("x,y,time\n1.0,2,0\n3,1\n", "line 3: its time is not a number"),
        ("t,x,y\n0,1.5,2\n1,3,4\nTotal,4.5,6", "line 4: its t is not a number"),
        ("x,y,note\n1,2,a\nlost,lost,b\n3,4,c", "line 3: 'lost' is not a number"),
        ('x,y\n1.0,"2\n3"\n4,5', "line 2: .* is not a number"),
        ("1,5;2\n3.142;4", "line 2: the point in 3.142 may mark decimals or thousands"),
        ("PK\3\4\24\0\0", "is not text. Save it as CSV"),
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

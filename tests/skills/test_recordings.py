import numpy as np
import pytest

import rollwright as rw
from rollwright.cli.main import main

DUMP = (
    "Ball:47.0 21 1\tAction:0 0 2\tBlock0:23 13.5 1\tBlock1:23 16.5 1\t\n"
    "Action:0 0 3\tBall:48 22 1\tBlock0:23 13.5 1\tBlock1:23 16.5 0\t\n"
    "Ball:49 23 1\tAction:0 0 0\tBlock0:23 13.5 1\tBlock1:23 16.5 0\t\n"
)


def test_a_dump_is_read_with_its_groups_and_segmented_by_object(tmp_path, capsys):
    (path := tmp_path / "dump.txt").write_bytes(DUMP.replace("\n", "\r\n").encode("utf-8-sig"))
    recording = rw.skills.Recording.read(path)
    assert recording.actions.tolist() == [2, 3, 0]
    assert recording.objects["Ball"].tolist() == [[47, 21, 1], [48, 22, 1], [49, 23, 1]]
    assert recording.objects["Block"][..., 2].tolist() == [[1, 1], [1, 0], [1, 0]]
    main(["segment", str(path), "--columns", "Ball"])
    assert capsys.readouterr().out.splitlines()[1:] == ["0,2,constant,1 1"]
    with pytest.raises(SystemExit):
        main(["segment", str(path)])
    assert "Name one of its objects" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["play.csv", "play.txt"])
def test_what_is_written_reads_back_exactly(name):
    random = np.random.default_rng(0)
    objects = {"a, b.c": random.normal(size=(9, 3)), "Brick": random.normal(size=(9, 12, 3))}
    starts = np.arange(9) % 4 == 0
    rw.skills.Recording(objects, np.arange(9) - 1, starts).write(name)
    again = rw.skills.Recording.read(name)
    np.testing.assert_equal(again.objects, objects)
    assert again.actions.tolist() == list(range(-1, 8))
    assert again.starts.tolist() == (starts if name == "play.csv" else np.arange(9) == 0).tolist()


def test_a_tables_columns_may_be_in_any_order_and_respelt(tmp_path):
    header = (
        "B1 Row,B1 Column,B1 Attribute,reward,B0.ROW,B0.column,B0-attribute,ACTION,Episode Start"
    )
    (path := tmp_path / "play.csv").write_text(f"{header}\n" + "1,2,3,9,4,5,6,7,1\n" * 2)
    recording = rw.skills.Recording.read(path)
    np.testing.assert_equal(recording.objects, {"B": np.array([[[4, 5, 6], [1, 2, 3]]] * 2)})
    assert (recording.actions.tolist(), recording.starts.tolist()) == ([7, 7], [True, True])


def test_a_recordings_other_columns_may_hold_anything(tmp_path):
    lines = ["Action;A.row;A.column;A.attribute;score", "-;px;px;-;-", "1;1,5;2;3;", "0;4;5;6;7"]
    (path := tmp_path / "play.csv").write_text("\n".join(lines))
    assert rw.skills.Recording.read(path).objects["A"].tolist() == [[1.5, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DUMP[:-9], "line 3: 'Block1:23' is not Name:row column attribute"),
        (DUMP.replace("Ball:49", "Bal:49"), r"line 3: Ball? is not in both"),
        (DUMP.replace("49 23", "49 x"), "line 3: 'x' is not a number"),
        ("Action,Ball.row,Ball.column\n0,1,2\n", "no column Ball.attribute"),
        ("x,y\n1,2\n", "not a recording"),
        ("Action,A.row,A.column,A.attribute\n1e30,1,2,3\n", "not a recording"),
        ("Action;A.row;A.column;A.attribute\n1;1,016;2;3\n", "line 2: the comma in 1,016 may"),
        pytest.param("-1 " * 60 + "0.5\n", "not a recording", id="no backtracking"),
        pytest.param("a" * 10**5 + "\n", "without a row of numbers", id="one long word"),
    ],
)
def test_a_broken_recording_is_refused(tmp_path, text, message):
    (path := tmp_path / "broken").write_text(text)
    with pytest.raises(rw.RollwrightError, match=message):
        rw.skills.Recording.read(path)

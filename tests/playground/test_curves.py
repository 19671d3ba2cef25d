import base64

import numpy as np
import pytest


def encode_upload(text):
    return {"name": "data.csv", "content": base64.b64encode(text.encode())}


@pytest.mark.parametrize("settings", [{"layers": "100"}, {"layers": "8,8,"}, {"points": "file"}, {"seed": "1.5"}])
def test_invalid_setting_changes_nothing(open_session, settings):
    curves = open_session("curves", model="network")
    curves.execute("add", x=0, y=1, label=0)
    before = curves.execute("step")
    assert curves.session.execute("set", {"settings": settings})
    assert curves.frame == before


def test_clicked_points_survive_seed_and_return_on_undo(open_session):
    curves = open_session("curves")
    curves.execute("add", x=0.5, y=1, label=0)
    before = curves.set(seed=5)
    assert before["points"][-1] == [0.5, 1, 0]
    assert len(curves.set(points="rents")["points"]) == 6
    assert curves.execute("undo")["points"] == before["points"]


def test_network_accepts_point_of_new_class(open_session):
    curves = open_session("curves", points="xor", model="network")
    curves.execute("step")
    assert curves.execute("add", x=0, y=0, label=1)["training"]
    curves.execute("add", x=0, y=0.5, label=2)
    curves.execute("step")
    assert curves.view.fit.model.classes_.tolist() == [0, 1, 2]


def test_kmeans_alternates_assignment_and_update(open_session):
    curves = open_session("curves", points="blobs", seed=1)
    frame = curves.frame
    X = np.array(frame["points"])[:, :2]
    assert frame["labels"] is None
    assert all(center in X.tolist() for center in frame["centers"])
    while frame["phase"] != "converged":
        previous, frame = frame, curves.execute("step")
        centers, labels = np.array(frame["centers"]), np.array(frame["labels"])
        if frame["phase"] != "assigned":
            assert frame["labels"] == previous["labels"]
            np.testing.assert_allclose(centers, [X[labels == index].mean(axis=0) for index in range(3)])
        if frame["phase"] != "moved":
            assert frame["centers"] == previous["centers"]
            np.testing.assert_array_equal(labels, np.linalg.norm(X[:, None] - centers, axis=2).argmin(axis=1))
    assert len(frame["training"]) > 2


@pytest.mark.parametrize(
    ("header", "format_x", "x_label", "first_x"),
    [
        ("x", str, "x", 1),
        ("id", str, "id", 1),
        ("day", "2024-01-{:02}".format, "day (days from the first)", 0),
        ("day", lambda day: ["Mon", "Tue", "Wed"][day % 3], "row", 1),
    ],
)
def test_ordinary_csv_is_plotted(open_session, header, format_x, x_label, first_x):
    text = f"{header},sales\n" + "".join(f"{format_x(day)},{day * day}\n" for day in range(1, 31))
    frame = open_session("curves").execute("upload", **encode_upload(text))
    assert frame["axisLabels"] == (x_label, "sales")
    assert sorted(frame["points"]) == [[first_x + index, (index + 1) ** 2, 0] for index in range(30)]


def test_omitted_rows_are_reported(open_session):
    text = "a,b\n5,\n" + "".join(f"{index % 50},{index % 7}.5\n" for index in range(1500))
    frame = open_session("curves").execute("upload", **encode_upload(text))
    assert len(frame["points"]) == 1000
    assert frame["messages"][-2:] == [
        "Rows left out for a missing value: 1.",
        "A random 1,000 of the 1,500 rows are shown and fitted.",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("only;words\na;b\nc;d\n", "data.csv has no column of numbers"),
        ("when,y\n01/02/2020,1\n03/04/2020,5\n05/06/2020,2\n", "dates like 2020-12-31"),
        ("x,y\n" + "".join(f"{index * 3},{index}\n" for index in range(40)) + "oops,1\n", "'oops'"),
        ("", "data.csv is empty"),
    ],
)
def test_csv_error_names_no_flag(open_session, text, expected):
    message = open_session("curves").session.execute("upload", encode_upload(text))
    assert expected in message
    assert "--" not in message

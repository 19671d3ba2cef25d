import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from rachel import RachelError
from rachel.core.files import check_writable, open_atomic, write_csv, write_new_file


def test_concurrent_writers_get_distinct_names(tmp_path):
    (tmp_path / "model.rachel").write_text("earlier")
    barrier = Barrier(8)

    def write_number(number):
        return write_new_file(tmp_path / "model.rachel", lambda path: (path.write_text(str(number)), barrier.wait(30)))

    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(write_number, range(8)))
    assert [path.read_text() for path in paths] == list("01234567")
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        *(f"model-{number}.rachel" for number in range(2, 10)),
        "model.rachel",
    ]
    assert (tmp_path / "model.rachel").read_text() == "earlier"


def test_interrupted_write_leaves_no_partial_file(tmp_path):
    def write_partially(path):
        path.write_text("partial")
        raise KeyboardInterrupt

    (tmp_path / "model").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_new_file(tmp_path / "model", write_partially)
    with pytest.raises(KeyboardInterrupt), open_atomic(tmp_path / "model") as temporary_path:
        write_partially(temporary_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model": "earlier"}


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_link_to_input_is_refused(tmp_path, create_link):
    (tmp_path / "data.csv").write_text("x\n1\n")
    create_link(tmp_path / "data.csv", tmp_path / "link.csv")
    with pytest.raises(RachelError, match="already uses"):
        check_writable(tmp_path / "link.csv", tmp_path / "data.csv")


def test_write_csv_escapes_formulas(tmp_path):
    write_csv(tmp_path / "out.csv", ["=1+1", "b"], [["-1.5", -2], ["@x", None]])
    assert (tmp_path / "out.csv").read_text() == "'=1+1,b\n-1.5,-2\n'@x,\n"

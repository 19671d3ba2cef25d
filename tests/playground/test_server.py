import http.client
import json

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from rachel.playground.server import MAX_SESSIONS, Handlers, listen


def get_status(port, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", path, headers=headers)
    return connection.getresponse().status


def connect_view(port, path="grid", **options):
    options = {"origin": f"http://127.0.0.1:{port}"} | options
    return connect(f"ws://127.0.0.1:{port}/view/{path}", proxy=None, **options)


def receive_frame(socket, predicate):
    while True:
        frame = json.loads(socket.recv(180))
        if "controls" not in frame:
            socket.send("drawn")
            if predicate(frame):
                return frame


def send_command(socket, number, command, **arguments):
    socket.send(json.dumps({"do": command, "number": number, **arguments}))
    return receive_frame(socket, lambda frame: frame["answered"] == number)


def test_listens_on_loopback_and_reports_busy_port(port, run_cli):
    with listen(0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
    assert f"Port {port} is in use" in run_cli("playground", "--port", port).err


def test_rejects_other_origins_and_paths(port):
    assert get_status(port, "/") == get_status(port, "/app.js") == 200
    assert get_status(port, "/", Host="elsewhere.example") == 403
    assert get_status(port, "/", Origin="http://elsewhere.example") == 403
    for path in "/../server.py", "/%2e%2e/server.py", "/..%2fserver.py", "/view/grid/agent?session=unknown":
        assert get_status(port, path) == 404
    for origin in "http://elsewhere.example", "http://127.0.0.1:1", None:
        with pytest.raises(InvalidStatus):
            connect_view(port, origin=origin).close()


def test_state_belongs_to_session_id(port):
    with connect_view(port, "grid?session=a") as first, connect_view(port, "grid?session=b") as other:
        assert [send_command(first, number, "step")["steps"] for number in (1, 2)] == [1, 2]
        assert send_command(other, 1, "step")["steps"] == 1
    with connect_view(port, "grid?session=a") as reloaded, connect_view(port, "grid?session=a") as duplicate:
        assert send_command(reloaded, 1, "open", settings={})["steps"] == 2
        send_command(duplicate, 1, "step")
        assert receive_frame(reloaded, lambda frame: True)["steps"] == 3


def test_least_recently_used_session_is_evicted():
    handlers = Handlers()
    for index in [*range(MAX_SESSIONS), 0, MAX_SESSIONS]:
        handlers.acquire_session(str(index), "grid")
    assert {int(session_id) for session_id, _ in handlers.sessions} == set(range(MAX_SESSIONS + 1)) - {1}


@pytest.mark.parametrize("view", ["grid", "games", "curves"])
def test_malformed_commands_return_message(port, view):
    commands = [
        {"do": "unknown"},
        {"do": "set", "settings": {"seed": -1}},
        {"do": "set", "settings": {"seed": "nan"}},
        {"do": "set", "settings": {"color": 1}},
        {"do": "upload", "name": "zeros", "content": "AAAA"},
    ]
    with connect_view(port, view) as socket:
        send_command(socket, 1, "open", settings={})
        for message in ["[", "{}", b"\0", *(json.dumps(command | {"number": 1}) for command in commands)]:
            socket.send(message)
            assert receive_frame(socket, lambda frame: True)["message"]
        assert send_command(socket, 2, "set", settings={"seed": "004"})["settings"]["seed"] == 4

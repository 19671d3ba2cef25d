"""Run the main job and the playground from an installed package. Run it outside the checkout."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

from websockets.sync.client import connect

command = Path(sys.executable).with_name("rachel")
gap = json.loads(subprocess.check_output([command, "train", "cards", "--json"]))["gap"]["percent"]
assert abs(gap) < 2, gap

with subprocess.Popen([command, "playground", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
    try:
        host = re.search(r"http://([^/]+)", server.stdout.readline())[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"drawWorld" in opener.open(f"http://{host}/grid.js").read()
        with connect(f"ws://{host}/view/grid", origin=f"http://{host}", proxy=None) as connection:
            connection.recv()
            connection.send(json.dumps({"do": "step", "number": 1}))
            assert json.loads(connection.recv())["steps"] == 1
    finally:
        server.terminate()
print(f"Python {sys.version.split()[0]}: the main job and the playground work.")

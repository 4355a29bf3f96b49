"""What a newcomer does first. `.ci/wheel` runs this in an empty folder, on a fresh installation."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

KERNEL = """
def scale(X: f32[64, 64], Y: f32[64, 64]):
    for i, j in grid(64, 64):
        Y[i, j] = X[j, i] * 2.0
"""


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def check_commands():
    assert not any(map(shutil.which, ("node", "cc", "gcc", "clang")))
    place = output(sys.executable, "-c", "import workbench; print(workbench.__file__)")
    assert Path(place.strip()).is_relative_to(sys.prefix), place
    checks = json.loads(output("workbench", "doctor", "--json"))["checks"]
    for name in ("compiler", "extension", "lessons", "database"):
        assert checks[name]["state"] == "ok", checks[name]
    Path("scale.py").write_text(KERNEL)
    tuned = json.loads(output("workbench", "tune", "scale.py", "--max-trials", "4", "--json"))
    assert tuned["tasks"][0]["best_seconds"] > 0, tuned
    assert "scale.o" in output("workbench", "export", "scale.py")


def check_lab():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        address = f"http://127.0.0.1:{port}/{path}"
        request = urllib.request.Request(address, headers={"Authorization": f"token {token}"})
        with opener.open(request, timeout=60) as response:
            return response.read().decode()

    command = ["workbench", "lab", "--no-browser", "--allow-root", f"--port={port}"]
    command += ["lessons", "--", "--ip=127.0.0.1", "--ServerApp.port_retries=0"]
    with open("lab.log", "w") as log:
        environment = {**os.environ, "JUPYTER_TOKEN": token}
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in (said := Path("lab.log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        page = get("lab").split('id="jupyter-config-data"')[1]
        settings = json.loads(page[page.index(">") + 1 : page.index("</script>")])
        loads = {each["name"]: each["load"] for each in settings["federated_extensions"]}
        for name in ("loop-workbench", "anywidget"):
            assert name not in settings["disabledExtensions"]
            assert get(f"lab/extensions/{name}/{loads[name]}")
        assert json.loads(get("api/contents/01-tour.ipynb"))["content"]["cells"]
    finally:
        server.terminate()
        server.wait(60)
    originals = Path(__file__).parents[1] / "notebooks"
    missing = [x.name for x in originals.glob("*.ipynb") if not Path("lessons", x.name).is_file()]
    assert not missing, f"These lessons were not shipped: {missing}"


if __name__ == "__main__":
    for variable in ("WORKBENCH_CACHE", "JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME"):
        os.environ[f"{variable}_DIR"] = str(Path(variable.lower()).absolute())
    check_commands()
    check_lab()
    print("The installed package works: doctor, tune, export, the extension, and the lessons.")

"""The committed bundle matches its sources, and pip puts it where JupyterLab looks."""

import json
import runpy
import shutil
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
EXTENSION = CHECKOUT / "extension"
digest = runpy.run_path(str(EXTENSION / "digest.py"))["digest"]


def test_bundle_is_fresh():
    stored = (EXTENSION / "bundle" / "sources.sha256").read_text().strip()
    assert digest() == stored, "The bundle is stale: run extension/build and commit it."


def test_digest_follows_the_sources_and_not_their_folder(tmp_path):
    copy = tmp_path / "elsewhere"
    shutil.copytree(EXTENSION, copy, ignore=shutil.ignore_patterns("node_modules", "lib"))
    assert digest(copy) == digest()
    with (copy / "src" / "panel.ts").open("a") as source:
        source.write("// changed\n")
    assert digest(copy) != digest()


def test_wheel_installs_the_bundle_under_its_own_name():
    manifest = json.loads((EXTENSION / "bundle" / "package.json").read_text())
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    shared = project["tool"]["hatch"]["build"]["targets"]["wheel"]["shared-data"]
    assert shared["extension/bundle"] == f"share/jupyter/labextensions/{manifest['name']}"
    assert (EXTENSION / "bundle" / manifest["jupyterlab"]["_build"]["load"]).is_file()

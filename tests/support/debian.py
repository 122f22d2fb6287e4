"""Unpacks Debian packages into a folder, without root."""

import re
import subprocess


def unpack(packages, path):
    """Unpack the packages, and those of their dependencies that this system lacks."""
    downloads = path.parent
    (downloads / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-q", f"-oDir::State::Lists={downloads}/lists", f"-oDir::Cache={downloads}"]
    subprocess.run([*apt, "update"], check=True)
    simulate = ["install", "--simulate", "--no-install-recommends", *packages]
    plan = subprocess.check_output([*apt, *simulate], text=True)
    missing = re.findall(r"^Inst (\S+)", plan, re.MULTILINE)
    subprocess.run([*apt, "download", *{*packages, *missing}], cwd=downloads, check=True)
    for package in downloads.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, path], check=True)

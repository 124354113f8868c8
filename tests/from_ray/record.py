"""Run programs on Ray, and record what they print. Needs root, for a namespace with only loopback.

    .venv-bench/bin/python -m tests.from_ray.record [NAME ...]

With no name it runs all of them. `surface` stands for Ray's public names and their arguments.
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from bench import loopback

HERE = Path(__file__).parent
PROGRAMS = {path.stem: path for path in sorted((HERE / "programs").glob("*.py"))}
RECORDED = HERE / "recorded"

# More CPUs than the machine may have, or Ray would wait for them for ever.
WITH_RAY = """
import ray, runpy, sys
ray.init(num_cpus=8, include_dashboard=False, object_store_memory=2**27, _temp_dir=sys.argv[2])
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def observed(output):
    """The JSON object that a program ends by printing."""
    return json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])


def record(name):
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:
        surface = name == "surface"
        arguments = [HERE / "surface.py"] if surface else ["-c", WITH_RAY, PROGRAMS[name], folder]
        ran = subprocess.run(
            [*loopback.PREFIX, sys.executable, *arguments],
            cwd=folder,
            env=os.environ | loopback.environment(Path(folder, "home")),
            capture_output=True,
            text=True,
        )
    if ran.returncode:
        print(f"{name} failed on Ray:\n{ran.stderr[-4000:]}", flush=True)
        return False
    seen = observed(ran.stdout)
    lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(seen[key])}" for key in seen)
    text = f'{{\n  "ray": "{version("ray")}",\n  "observed": {{\n{lines}\n  }}\n}}\n'
    (RECORDED / f"{name}.json").write_text(text)
    print(f"{name} recorded", flush=True)
    return True


if __name__ == "__main__":
    if why := loopback.obstacle():
        sys.exit(f"Ray is started only in a namespace of its own, and none can be made: {why}")
    outcomes = [record(name) for name in sys.argv[1:] or ["surface", *PROGRAMS]]
    sys.exit(not all(outcomes))

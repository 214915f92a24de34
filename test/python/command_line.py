"""Runs the command-line tools as a user does."""

import subprocess
from pathlib import Path

from safetensors.torch import load_file

TOOLS = Path(__file__).parents[2] / "build/bin"


def run_tool(name, *arguments, status=0, **options):
    done = subprocess.run([TOOLS / name, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def amp_run(*arguments, **options):
    return run_tool("amp-run", *arguments, **options)


def trained(*arguments, name="run.safetensors", **options):
    amp_run(*arguments, "--checkpoint", name, **options)
    return load_file(name)


def weights_in(state, model):
    return {name: state[name] for name in model.state_dict()}

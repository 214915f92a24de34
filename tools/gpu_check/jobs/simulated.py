"""Runs a module with the simulator standing in for the card: FOLDER MODULE [ARGUMENTS]."""

import importlib
import runpy
import sys

if __name__ == "__main__":
    _, folder, *sys.argv = sys.argv
    with importlib.import_module("simulator").simulated_card(folder):
        runpy.run_module(sys.argv[0], run_name="__main__")

"""`python -m lingo.tasks.car.score`: the command that scores detections."""

import runpy

if __name__ == "__main__":
    runpy.run_module("lingo.commands.score_detections", run_name="__main__")

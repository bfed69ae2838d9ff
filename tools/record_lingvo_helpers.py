"""Records what Lingvo gives for the calls in tests/core/lingvo/helper_calls.py.

Run it with a Python that has Lingvo 0.14.2. With `--verbose` it prints the errors' messages too.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "tests" / "core" / "lingvo"


def Record(script: dict[str, Any], has_shapes: bool) -> dict[str, Any]:
    """Maps each call's name to its result, or to the kind of error that it raises."""
    tools = script["Tools"]("lingvo", has_shapes)
    results = {}
    for name, calls in script["Calls"](tools).items():
        for index, call in enumerate(calls):
            with tools.tf.Graph().as_default():
                tools.py_utils.GetOrCreateGlobalStepVar()
                try:
                    results[f"{name} {index}"] = {"gives": script["Outcome"](tools, call)}
                except Exception as error:
                    results[f"{name} {index}"] = {"raises": type(error).__name__}
                    if "--verbose" in sys.argv:
                        print(name, index, has_shapes, type(error).__name__, str(error)[:300])
    return results


def main() -> None:
    script = runpy.run_path(str(FOLDER / "helper_calls.py"))
    with_shapes, without_shapes = Record(script, True), Record(script, False)
    lines = []
    for key, result in with_shapes.items():
        if without_shapes[key] != result:
            result = {**result, "without_shapes": without_shapes[key]}
        lines.append(f"{json.dumps(key)}: {json.dumps(result, separators=(',', ':'))}")
    (FOLDER / "helper_calls.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()

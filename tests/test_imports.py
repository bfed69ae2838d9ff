"""Tests what import-linter's contracts leave open: a cycle through a package's `__init__`."""

import graphlib

import grimp


def test_no_module_imports_itself_through_others():
    """Imports within functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("lingo", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "lingo.errors" in imports["lingo.core.params.params"]
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError lists the modules of a cycle.

"""Lingvo's spellings, which users' files need and lingo's own code never uses.

Users reach its modules by their flat names, such as `lingo.core.py_utils`. The `.ini` files list
the options and the names that lingo lacks. `params/lingvo_options.py` and `left_out.py` read them.
"""

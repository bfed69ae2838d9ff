"""`python -m lingo.tasks.asr.score`: the command that scores transcripts."""

import runpy

if __name__ == "__main__":
    runpy.run_module("lingo.commands.score_transcripts", run_name="__main__")

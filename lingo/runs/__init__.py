"""The life of a run: choose its params, start or resume it, score it, ask it and export it."""

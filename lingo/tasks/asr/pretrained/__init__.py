"""Whisper, as it was published or tuned on the user's recordings."""

"""Published language models: tuned on text or conversations, and asked."""

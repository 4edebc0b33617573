"""Output for a terminal or a notebook: escaping, progress bars and the summary."""

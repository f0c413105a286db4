"""Studies: searches over a user's own knobs, which their clients drive by asking and telling."""

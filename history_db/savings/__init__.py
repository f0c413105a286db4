"""The search time that the history saves, for one job and summed over many."""

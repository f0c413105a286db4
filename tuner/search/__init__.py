"""Choosing what to try: seeds from history, the strategies, and the loop that runs them."""

"""The processes that compile, check and time candidates, and one job's use of them."""

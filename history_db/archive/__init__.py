"""The history as a file that can be carried to another store: JSON Lines of data only, without source or libraries."""

"""Export and import of the history. The file is JSON Lines, and holds only data: no source and no libraries."""
